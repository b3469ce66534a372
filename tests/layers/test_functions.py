"""`as_cell` and `as_layer`, on plain functions and on the modules of other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support import assert_close, drawn, normal, total

import jaxrnn

XS = normal(2, 4, 3)


def assert_equals_a_plain_scan(cell):
    def plain(cell):
        return jax.vmap(lambda row: jax.lax.scan(lambda state, x: cell(state, x), cell.initial_state(), row))(XS)

    def with_gradient(run):
        return jax.jit(jax.grad(lambda cell: (total(run(cell)), run(cell)), has_aux=True))(cell)

    assert_close(with_gradient(lambda cell: jaxrnn.scan(cell, XS, backend="kernel")), with_gradient(plain))


def test_a_flax_cell_takes_the_kernel():
    module, start = linen.OptimizedLSTMCell(5), (np.zeros(5, np.float32),) * 2
    assert_equals_a_plain_scan(jaxrnn.as_cell(module.apply, drawn(module.init, start, XS[0, 0]), lambda _: start))


def test_an_equinox_cell_takes_the_kernel():
    equinox = pytest.importorskip("equinox")
    module = drawn(lambda key: equinox.nn.GRUCell(3, 5, key=key))
    assert_equals_a_plain_scan(
        jaxrnn.as_cell(lambda m, h, x: (m(x, h),) * 2, module, lambda m: jnp.zeros(m.hidden_size))
    )


def test_leaves_that_are_not_arrays_are_static():
    def apply(params, x):
        return params["function"](params["gain"] * x)[: params["size"]]

    for size in 1, 2:
        layer = jaxrnn.as_layer(apply, {"gain": np.float32(2), "size": size, "function": jnp.abs})
        assert jax.tree.leaves(layer) == [2]
        assert_close(jaxrnn.scan(layer, XS)[1], abs(2 * XS)[..., :size])


def test_a_learned_start_gets_the_gradient_of_every_piece():
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x,) * 2, np.float32(10), lambda start: start, input_rank=0)

    def loss(cell):
        return jaxrnn.scan(cell, np.float32([1, 2, 4]), resets=np.array([False, False, True]))[1].sum()

    value, gradients = jax.jit(jax.value_and_grad(loss))(cell)
    assert_close((value, gradients.params), (11 + 13 + 14, 3))


def test_a_layer_may_declare_extras_and_a_rank_for_each_input():
    layer = jaxrnn.as_layer(lambda _, x, *, context: x[0].sum() * x[1] + context, (), input_rank=(1, 0))
    _, ys = jaxrnn.scan(layer, (XS, XS[..., 0]), context=np.float32([1, 2]))
    assert_close(ys, XS.sum(-1) * XS[..., 0] + [[1], [2]])


def test_arguments_in_the_wrong_order():
    with pytest.raises(TypeError, match="start must be a function"):
        jaxrnn.as_cell(lambda _, h, x: (h, x), (), np.zeros(3))
    with pytest.raises(TypeError, match="apply must be a function"):
        jaxrnn.as_layer(np.zeros(3), jnp.add)
