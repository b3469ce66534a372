"""The chrono and identity initialisers."""

import jax
import numpy as np
import pytest
from support import assert_close

import jaxrnn
from jaxrnn.initializers import chrono, identity

KEY = jax.random.key(0)


def test_chrono_spreads_an_lstms_time_constants_evenly():
    i, f, g, o = np.asarray(chrono(1000, gates=(-1, 1, 0, 0))(KEY, (4 * 2000,))).reshape(4, -1)
    np.testing.assert_allclose(np.percentile(np.exp(f), [0, 25, 50, 75, 100]), [1, 250, 500, 750, 999], atol=30)
    assert (i == -f).all()
    assert not g.any()
    assert not o.any()


@pytest.mark.parametrize("name", ["LSTM", "PeepholeLSTM", "LayerNormLSTM", "SLSTM", "GRU", "MinGRU", "MinLSTM"])
def test_chrono_makes_each_gated_cell_keep_its_state(name):
    zeros = jax.nn.initializers.zeros
    cell = getattr(jaxrnn, name).init(KEY, 1, 5, bias_init=chrono(1e6), input_init=zeros)
    cell = cell.replace(state_weight=0 * cell.state_weight) if hasattr(cell, "state_weight") else cell
    state = jax.tree.map(lambda leaf: leaf + 1, cell.initial_state())
    state, _ = cell(state, np.zeros(1, np.float32))
    memory = state.c * np.exp(getattr(state, "m", 1) - 1) if hasattr(state, "c") else state
    assert_close(memory, np.ones(5), tolerance=1e-3)


def test_identity_fills_each_gate_and_a_diagonal():
    assert_close(jaxrnn.GRU.init(KEY, 1, 5, state_init=identity(0.5)).state_weight, np.tile(np.eye(5) / 2, 3))
    assert_close(jaxrnn.IndRNN.init(KEY, 1, 5, state_init=identity()).state_weight, np.ones(5))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: chrono(1), ValueError, "at least 2"),
        (lambda: chrono(float("nan")), ValueError, "at least 2"),
        (lambda: chrono("long"), TypeError, "must be a Python number"),
        (lambda: chrono(10, gates=(2, 0)), ValueError, "-1, 0 or 1"),
        (lambda: chrono(10, gates=(1, 0))(KEY, (5,)), ValueError, "2 gates of one size"),
        (lambda: jaxrnn.Elman.init(KEY, 1, 5, bias_init=chrono(10)), ValueError, "without gates"),
        (lambda: identity(KEY), TypeError, r"state_init=identity\(\)"),
        (lambda: identity()(KEY, (2, 2, 2)), ValueError, "a matrix or its diagonal"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        make()
