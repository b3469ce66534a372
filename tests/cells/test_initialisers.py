"""What `init` draws for the three classic cells."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal

import jaxrnn

GATES = {jaxrnn.Elman: 1, jaxrnn.GRU: 3, jaxrnn.LSTM: 4}
each_cell = pytest.mark.parametrize("cell", GATES, ids=lambda cell: cell.__name__)


@functools.cache
def default(cell):
    return jax.device_get(cell.init(jax.random.key(0), 24, 40))


@each_cell
def test_each_gate_has_its_own_orthogonal_state_weight(cell):
    blocks = np.split(default(cell).state_weight, GATES[cell], axis=1)
    for block in blocks:
        assert_close(block.T @ block, np.eye(40))
    assert len({block.tobytes() for block in blocks}) == GATES[cell]


@each_cell
def test_input_weights_are_glorot(cell):
    weight = default(cell).input_weight
    assert weight.shape == (24, GATES[cell] * 40)
    assert weight.var() == pytest.approx(2 / (24 + 40), rel=0.15)


@each_cell
def test_only_the_forget_gate_has_a_bias(cell):
    expected = [0, 1, 0, 0] if cell is jaxrnn.LSTM else [0] * GATES[cell]
    assert_close(default(cell).bias, np.repeat(expected, 40))


@each_cell
def test_the_initial_state_is_zero(cell):
    assert {float(value) for leaf in jax.tree.leaves(default(cell).initial_state()) for value in leaf.tolist()} == {0}


@each_cell
def test_options(cell):
    constants = {
        f"{name}_init": jax.nn.initializers.constant(n) for n, name in enumerate(["input", "state", "bias"], 1)
    }
    layer = jax.jit(lambda: cell.init(jax.random.key(0), 2, 3, dtype=jnp.bfloat16, **constants))()
    assert [set(leaf.ravel().tolist()) for leaf in jax.tree.leaves(jax.device_get(layer))[:3]] == [{1}, {2}, {3}]
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(layer)} == {"bfloat16"}
    assert len(jax.tree.leaves(drawn(cell.init, 2, 3, use_bias=False))) == 2


def test_orthogonal_weights_can_be_drawn_in_half_precision():
    weight = np.float32(jaxrnn.Elman.init(jax.random.key(0), 24, 40, dtype=jnp.bfloat16).state_weight)
    assert_close(weight.T @ weight, np.eye(40), tolerance=1e-2)


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ((3, 0), {}, ValueError, "hidden_size must be at least 1"),
        ((3.0, 4), {}, TypeError, "input_size must be an integer"),
        ((3, (4, 4)), {}, TypeError, "hidden_size must be an integer"),
        ((3, 4), {"dtype": jnp.int32}, TypeError, "dtype must be a floating-point type"),
    ],
)
@each_cell
def test_bad_arguments(cell, sizes, options, error, message):
    with pytest.raises(error, match=message):
        drawn(cell.init, *sizes, **options)


def test_a_gru_that_resets_before_the_matmul_has_no_candidate_bias():
    assert drawn(jaxrnn.GRU.init, 3, 4, reset_after=False).candidate_bias is None
    with pytest.raises(ValueError, match="no candidate_bias"):
        jaxrnn.scan(drawn(jaxrnn.GRU.init, 3, 4).replace(reset_after=False), normal(2, 3))
