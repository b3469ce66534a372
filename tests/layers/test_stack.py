"""`Stack`: building one, and what it takes as a layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal
from user_cells import Sum

import jaxrnn
from jaxrnn import Stack


def test_init_chains_sizes_and_puts_dropout_only_between_layers():
    stack = drawn(Stack.init, jaxrnn.GRU, 3, (4, 5), bidirectional=True, dropout=0.25, reset_after=False)
    first, dropout, second = stack.layers
    assert dropout == jaxrnn.Dropout(0.25)
    assert (first.backward.input_weight.shape, second.forward.input_weight.shape) == ((3, 12), (8, 15))
    assert not second.backward.reset_after
    assert len(drawn(Stack.init, jaxrnn.GRU, 3, (4, 5)).layers) == 2


def test_init_draws_other_weights_for_each_layer_and_direction():
    uniform = jax.nn.initializers.uniform()
    options = {"bidirectional": True, "use_bias": False, "input_init": uniform, "state_init": uniform}
    stack = Stack.init(jax.random.key(0), jaxrnn.Elman, 2, (1, 1), **options)
    values = np.concatenate([np.ravel(leaf) for leaf in jax.device_get(jax.tree.leaves(stack))])
    assert len(set(values)) == len(values) == 12


@pytest.mark.parametrize("hidden_sizes", [4, ()])
def test_init_wants_a_list_of_sizes(hidden_sizes):
    with pytest.raises(TypeError, match="hidden_sizes must list one size for each layer"):
        drawn(Stack.init, jaxrnn.GRU, 3, hidden_sizes)


def test_the_state_has_one_entry_for_each_layer():
    results = jaxrnn.scan(Stack([Sum(), jnp.negative, Stack([Sum()])]), np.float32([1, 2]))
    assert_close(results, ((3, (), (-4,)), [-1, -4]))


def test_a_callable_pytree_keeps_its_arrays_as_leaves():
    stack = Stack((Sum(), jax.tree_util.Partial(jnp.multiply, np.float32(3))))
    value, gradients = jax.jit(jax.value_and_grad(lambda s: jaxrnn.scan(s, np.float32([1, 2]))[1].sum()))(stack)
    assert_close((value, *jax.tree.leaves(gradients)), (12, 4))


def test_a_stack_that_begins_with_a_function_must_state_its_input_rank():
    images = normal(2, 4, 3, 3)
    with pytest.raises(ValueError, match="input_rank"):
        jaxrnn.scan(Stack((jnp.sum, Sum())), images)
    stack = jax.tree.map(lambda leaf: leaf, Stack((jnp.sum, Sum()), input_rank=2))
    assert_close(jaxrnn.scan(stack, images)[1], images.sum((2, 3)).cumsum(1))


def test_replacing_the_layers_keeps_a_stated_rank_and_renews_an_inferred_one():
    assert Stack((jnp.sum,), input_rank=2).replace(layers=(jnp.max,)).input_rank == 2
    assert Stack((Sum(),)).replace(layers=(jaxrnn.Dropout(0.5),)).input_rank == 1


def test_sizes_that_do_not_chain():
    stack = Stack((drawn(jaxrnn.GRU.init, 3, 4), drawn(jaxrnn.Linear.init, 5, 2)))
    with pytest.raises(ValueError, match=r"Linear was built for inputs of shape \(5,\).*\(4,\)"):
        jaxrnn.scan(stack, normal(2, 3))


@pytest.mark.parametrize(("layers", "message"), [(Sum(), "sequence of layers"), ((jaxrnn.GRU,), r"GRU\.init")])
def test_what_is_not_a_list_of_layers(layers, message):
    with pytest.raises(TypeError, match=message):
        Stack(layers)


def test_two_layers_without_their_brackets():
    with pytest.raises(TypeError, match=r"Stack\(\(a, b\)\)"):
        Stack(Sum(), Sum())


def test_a_subclass_with_its_own_step_is_run_as_written():
    class Doubling(Stack):
        def __call__(self, state, x):
            return Stack.__call__(self, state, 2 * x)

    assert_close(jaxrnn.scan(Doubling((Sum(),)), np.float32([1, 2]))[1], [2, 6])
