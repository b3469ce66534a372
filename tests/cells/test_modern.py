"""What is particular to each later cell. The conformance suite checks their equations and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import LRU, LSTM, SLSTM, IndRNN, LayerNormLSTM, MinGRU, MinLSTM, PeepholeLSTM, ProjectedLSTM

KEY = jax.random.key(0)
CELLS = [PeepholeLSTM, ProjectedLSTM, LayerNormLSTM, IndRNN, MinGRU, MinLSTM, LRU, SLSTM]


def init_of(cell):
    return functools.partial(cell.init, output_size=2) if cell is ProjectedLSTM else cell.init


def is_finite(tree):
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree))


def outputs_and_gradient(cell, xs):
    def loss(cell):
        ys = jaxrnn.scan(cell, xs)[1]
        return jnp.tanh(ys).sum(), ys

    gradient, ys = jax.jit(jax.grad(loss, has_aux=True))(cell)
    return ys, gradient


@pytest.mark.parametrize("cell", CELLS)
def test_half_precision_weights_keep_a_float32_state(cell):
    layer = jax.eval_shape(lambda: init_of(cell)(KEY, 3, 5, dtype=jnp.bfloat16, use_bias=False))
    state, ys = jax.eval_shape(jaxrnn.scan, layer, jnp.ones((4, 3), jnp.bfloat16))
    assert layer.bias is None
    assert {leaf.dtype.name for leaf in jax.tree.leaves((layer, ys))} == {"bfloat16"}
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32"}


@pytest.mark.parametrize("cell", CELLS)
def test_stacks_in_both_directions(cell):
    options = {"output_size": 2} if cell is ProjectedLSTM else {}
    model = jax.eval_shape(lambda: jaxrnn.Stack.init(KEY, cell, 3, (5, 5), bidirectional=True, **options))
    assert jax.eval_shape(jaxrnn.scan, model, normal(4, 3))[1].shape == (4, 4 if options else 10)


@pytest.mark.parametrize("cell", CELLS)
def test_mistakes_name_the_cell(cell):
    with pytest.raises(ValueError, match=f"{cell.__name__}.init: hidden_size must be at least 1"):
        init_of(cell)(KEY, 3, 0)
    with pytest.raises(TypeError, match=f"{cell.__name__}.init has no option 'bias'.*use_bias"):
        init_of(cell)(KEY, 3, 5, bias=False)
    with pytest.raises(ValueError, match=rf"{cell.__name__} was built for inputs of shape \(3,\)"):
        jaxrnn.scan(drawn(init_of(cell), 3, 5), normal(2, 4))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: MinGRU.init(KEY, 3, 5, state_init=jax.nn.initializers.ones), TypeError, "no option 'state_init'"),
        (lambda: ProjectedLSTM.init(KEY, 3, 5, 0), ValueError, "output_size must be at least 1"),
        (lambda: IndRNN(normal(3, 5), normal(5), limit=0), ValueError, "limit must be positive"),
        (lambda: LayerNormLSTM.init(KEY, 3, 5, epsilon=0), ValueError, "epsilon must be positive"),
        (lambda: LRU.init(KEY, 3, 5, max_radius=1.1), ValueError, "max_radius <= 1"),
        (lambda: LRU.init(KEY, 3, 5, min_radius=0.9, max_radius=0.5), ValueError, "min_radius <= max_radius"),
        (lambda: LRU.init(KEY, 3, 5, max_phase=0), ValueError, "max_phase must be positive"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("cell", CELLS)
def test_a_wide_cell_with_dropped_weights_keeps_the_kernel(cell):
    layer = jaxrnn.WeightDrop(drawn(init_of(cell), 96, 96), 0.5, "input_weight")
    (entry,) = jaxrnn.explain(layer, normal(2, 4, 96), key=KEY).entries
    assert (entry.backend, entry.gradient_backend) == ("kernel", "kernel"), entry.reason


def test_a_new_peephole_lstm_is_an_lstm():
    cell, xs = PeepholeLSTM.init(KEY, 3, 5), normal(2, 6, 3)
    assert_close(jaxrnn.scan(cell, xs), oracles.scan(LSTM.init(KEY, 3, 5), xs))


def test_layer_norm_lstm_ignores_the_scale_of_its_input_weights():
    cell, xs = drawn(LayerNormLSTM.init, 3, 4, epsilon=1e-9), normal(2, 5, 3)
    assert_close(jaxrnn.scan(cell.replace(input_weight=10 * cell.input_weight), xs), jaxrnn.scan(cell, xs))


def test_layer_norm_lstm_has_a_finite_gradient_after_silence():
    xs = np.concatenate([np.zeros((30, 3), np.float32), normal(5, 3)])
    assert is_finite(outputs_and_gradient(LayerNormLSTM.init(KEY, 3, 5), xs))


def test_indrnn_clips_its_recurrent_weights_and_can_leave_the_limit():
    cell = IndRNN(np.ones((1, 3), np.float32), np.float32([3, 1, 0.5]), limit=1.0)
    last = jax.jit(lambda cell: jaxrnn.scan(cell, np.ones((3, 1), np.float32))[0])
    assert_close(last(cell), [3, 3, 1.75])
    assert_close(jax.grad(lambda cell: last(cell).sum())(cell).state_weight, [0, 3, 2])
    assert_close(last(cell.replace(limit=None)), [13, 3, 1.75])


def test_min_lstm_mixes_evenly_when_both_gates_are_shut():
    ys, gradient = outputs_and_gradient(MinLSTM(np.float32([[-200, -200, 1]])), np.ones((2, 1), np.float32))
    assert_close(ys, [[0.5], [0.75]])
    assert is_finite(gradient)


@pytest.mark.parametrize("exponential_forget", [False, True])
def test_slstm_is_finite_on_huge_inputs(exponential_forget):
    cell = SLSTM.init(KEY, 3, 5, exponential_forget=exponential_forget)
    ys, gradient = outputs_and_gradient(cell, 1e4 * np.sign(normal(4, 50, 3)))
    assert is_finite(gradient)
    assert 0.5 < np.abs(ys).max() <= 1 + 1e-6


def test_slstm_with_an_exponential_forget_gate():
    cell, xs = drawn(SLSTM.init, 3, 5, exponential_forget=True), normal(2, 6, 3)
    assert_close(jaxrnn.scan(cell, xs), oracles.scan(cell, xs))


def test_lru_draws_its_eigenvalues_from_the_ring():
    cell = LRU.init(KEY, 3, 200, min_radius=0.999, max_radius=0.99999, max_phase=0.1)
    radius = np.exp(-np.exp(np.float64(cell.log_decay)))
    assert 0.999 < radius.min() < 0.9991 < 0.9999 < radius.max() < 0.99999
    assert 0.09 < np.exp(cell.log_phase).max() < 0.1
    np.testing.assert_allclose(np.exp(cell.log_gain), np.sqrt(1 - radius**2), rtol=1e-4)
    assert is_finite(LRU.init(KEY, 3, 200, min_radius=0, max_radius=1))


def test_lru_never_grows_whatever_its_weights():
    cell = jax.tree.map(lambda leaf: 20 * leaf, drawn(LRU.init, 3, 50))
    start = type(cell.initial_state())(np.ones(50, np.float32), np.zeros(50, np.float32))
    final, _ = jaxrnn.scan(cell, np.zeros((1000, 3), np.float32), state=start)
    assert 0.99 < np.hypot(*final).max() < 1.001
