"""The cell protocol: leaves, static fields, and the extras that a cell declares."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import user_cells
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import Bidirectional, Dropout, Residual, Stack, WithState

ONES = np.ones((3, 4, 64), np.float32)


def test_leaves_are_exactly_the_trainable_arrays():
    cell = drawn(user_cells.Leaky.init, 3, 5)
    model = Stack((cell, Dropout(0.5), jax.nn.relu))
    assert [leaf.shape for leaf in jax.tree.leaves(model)] == [(3, 5), (5, 5)]
    assert jax.tree.structure(cell) != jax.tree.structure(cell.replace(rate=0.2))


def test_a_cell_is_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        drawn(user_cells.Leaky.init, 3, 5).rate = 0.2


def test_optax_trains_a_model_as_it_is():
    model = Stack((drawn(jaxrnn.GRU.init, 1, 8), Residual(jnp.tanh), drawn(jaxrnn.Linear.init, 8, 1)))
    optimiser, xs = optax.sgd(0.05, momentum=0.9), normal(8, 6, 1)

    def loss(model):
        return jaxrnn.l2_loss(jaxrnn.scan(model, xs)[1][:, 1:], xs[:, :-1])

    def update(carry, _):
        model, state = carry
        value, gradients = jax.value_and_grad(loss)(model)
        updates, state = optimiser.update(gradients, state)
        return (optax.apply_updates(model, updates), state), value

    losses = jax.jit(lambda model: jax.lax.scan(update, (model, optimiser.init(model)), length=150)[1])(model).tolist()
    assert losses[-1] < 0.1 * losses[0]


class Draws(jaxrnn.Cell):
    """Outputs its input with one number from each of its keys appended."""

    def initial_state(self):
        return jnp.zeros(())

    def __call__(self, state, x, *, key, sequence_key):
        return state + 1, jnp.concatenate([x, jnp.stack([jax.random.uniform(key), jax.random.uniform(sequence_key)])])


def draws(model, **options):
    ys = jaxrnn.scan(model, np.zeros((3, 4, 0), np.float32), **({"key": jax.random.key(0)} | options))[1]
    return np.asarray(jax.tree.leaves(ys)[0])


def test_key_is_new_for_each_layer_row_and_step_and_sequence_key_for_each_layer_and_row():
    ys = draws(Stack((Draws(), Stack((Draws(), Bidirectional(Draws(), Draws(), lambda a, b: jnp.append(a, b[-2:])))))))
    of_step, of_sequence = ys[..., ::2], ys[..., 1::2]
    assert (of_sequence == of_sequence[:, :1]).all()
    assert len({*of_step.ravel(), *of_sequence.ravel()}) == 4 * (3 * 4 + 3)


def test_draws_depend_on_the_key_and_not_on_the_layout_or_the_kind_of_key():
    expected = draws(Draws())
    assert not np.isin(draws(Draws(), key=jax.random.key(1)), expected).any()
    assert_close(draws(Draws(), key=jax.random.PRNGKey(0)), expected)
    _, ys = jaxrnn.scan(Draws(), np.zeros((4, 3, 0), np.float32), key=jax.random.key(0), time_major=True)
    assert_close(np.swapaxes(np.asarray(ys), 0, 1), expected)


def test_a_stack_draws_the_same_whether_it_is_called_as_a_cell_or_layer_by_layer():
    stack = Stack((Draws(), Stack((Draws(),))))
    assert_close(draws(WithState(stack)), draws(stack))


class Passing(jaxrnn.Cell):
    layer: jaxrnn.Cell

    def __call__(self, state, x, **extras):
        return jaxrnn.call(self.layer, state, x, **extras)


class Forgetful(Passing):
    def __call__(self, state, x):
        return jaxrnn.call(self.layer, state, x)


def test_call_hands_a_users_wrapper_its_extras():
    _, ys = jaxrnn.scan(Passing(Dropout(0.5)), ONES, key=jax.random.key(0))
    assert set(np.asarray(ys).ravel()) == {0, 2}
    assert_close(jaxrnn.scan(Passing(Dropout(0.5)), ONES)[1], ONES)


def test_call_leaves_out_the_extras_that_a_layer_does_not_declare():
    assert jaxrnn.call(user_cells.Sum(), 1.0, 2.0, key=None, context=5) == (3.0, 3.0)


@pytest.mark.parametrize("inner", [Dropout(0.5), Stack((Dropout(0.5),)), Residual(Dropout(0.5))], ids=type)
def test_a_nested_dropout_is_never_silently_off(inner):
    with pytest.raises(TypeError, match=r"Dropout needs the extra 'key'.*jaxrnn\.call"):
        Forgetful(inner)(inner.initial_state(), ONES[0, 0])


def test_an_unknown_extra():
    with pytest.raises(TypeError, match=r"'rng'.*key, sequence_key.*context"):
        jaxrnn.call(user_cells.Sum(), 1.0, 2.0, rng=None)


def test_a_cell_that_needs_context_says_so():
    with pytest.raises(TypeError, match="Conditioned needs the extra 'context'"):
        jaxrnn.scan(drawn(user_cells.Conditioned.init, 3, 5), normal(2, 4, 3))


def test_containers_pass_context_on_and_resets_leave_it_alone():
    cell = jaxrnn.as_cell(lambda _, h, x, *, context: (h + context,) * 2, (), lambda _: 0.0, input_rank=0)
    model = Stack((Residual(Bidirectional(cell, Stack((cell,)), "sum")),))
    resets = np.array([[0, 0, 1], [0, 0, 0]])
    _, ys = jaxrnn.scan(model, np.zeros((2, 3), np.float32), context=np.float32([1, 10]), resets=resets)
    assert_close(ys, [[3, 3, 2], [40, 40, 40]])


def test_context_may_have_a_default():
    cell = jaxrnn.as_cell(lambda _, h, x, *, context=2.0: (h + context,) * 2, (), lambda _: 0.0, input_rank=0)
    assert_close(jaxrnn.scan(cell, normal(3))[1], [2, 4, 6])
