"""jaxrnn.analysis, against linear cells whose answers are known and against gradients of unrolled loops."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn import analysis


def decay(rate, size=()):
    return jaxrnn.as_cell(
        lambda w, h, x: (w * h + x,) * 2, np.float32(rate), lambda w: jnp.zeros(size), input_rank=len(size)
    )


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(scope="module")
def halving():
    return analysis.gradient_flow(decay(0.5), ones(3), lambda state, ys: state)


def test_the_decay_cell(halving):
    expected = [0.25, 0.5, 1], {"layer": [0.25, 0.5, 1]}, [0.25, 0.5, 1], [2, 1, 0], [0, 0.5, 1.5], [0, 0.25, 0.75]
    assert_close(halving, analysis.GradientFlow(*expected))


@pytest.mark.parametrize("rate", [0.5, 2.0])
def test_sizes_of_1e_minus_30_and_1e30_are_kept(rate):
    flow = analysis.gradient_flow(decay(rate, (4,)), ones(101, 4))
    np.testing.assert_allclose([flow.state, flow.input], [rate ** np.arange(100, -1, -1)] * 2, rtol=1e-5)
    assert (flow.weight[1:] > 0).all()
    assert float(flow.share.sum()) == pytest.approx(1, abs=1e-4)


def test_half_precision_is_analysed_in_float32():
    cell = jaxrnn.IndRNN(np.float16([[1]]), np.float16([0.5]))
    flow = analysis.gradient_flow(cell, np.ones((50, 1), np.float16))
    np.testing.assert_allclose([flow.state, flow.input], [0.5 ** np.arange(49, -1, -1)] * 2, rtol=1e-5)


def test_padding_resets_reverse_and_time_major():
    xs = np.float32([[1, 1], [1, np.nan], [1, 1], [1, 1], [1, np.nan]])
    mask, resets = ~np.isnan(xs), np.zeros((5, 2), bool)
    resets[3, 0] = True
    options = {"lengths": [5, 4], "mask": mask, "resets": resets, "reverse": True, "time_major": True}
    flow = analysis.gradient_flow(decay(0.5), xs, **options)
    assert flow.lag.T.tolist() == [[0, 1, 2, 3, 4], [0, -1, 1, 2, -1]]
    assert_close(flow.state.T, [[1, 0.5, 0.25, 0, 0], [1, 0, 0.5, 0.25, 0]])
    assert_close(flow.weight, [1.5 + 1.5, 0.5, 0.5, 0, 0])


def test_an_lstm_against_a_loop_with_its_own_weights_and_nudge_at_each_step():
    cell, xs, start = drawn(jaxrnn.LSTM.init, 3, 4), normal(5, 3), jaxrnn.LSTMState(normal(4), normal(4, seed=1))

    def unrolled(cells, nudges):
        def step(state, item):
            state = jax.tree.map(jnp.add, item[0](state, item[1])[0], item[2])
            return state, state.h

        return total(jax.lax.scan(step, start, (cells, xs, nudges)))

    zeros = np.zeros((5, 4), np.float32)
    cells = jax.tree.map(lambda leaf: np.stack([leaf] * 5), cell)
    terms, by_state = jax.jit(jax.grad(unrolled, (0, 1)))(cells, jaxrnn.LSTMState(zeros, zeros))
    assert_close(analysis.step_gradients(cell, xs, lambda *results: total(results), state=start), terms)
    flow = analysis.gradient_flow(cell, xs, lambda *results: total(results), state=start)
    flat = np.concatenate([np.reshape(leaf, (5, -1)) for leaf in jax.tree.leaves(terms)], axis=1)
    assert_close(flow.state, np.linalg.norm(np.concatenate(by_state, axis=1), axis=1))
    assert_close(flow.weight, np.linalg.norm(flat, axis=1))
    assert_close(flow.share, flat @ flat.sum(0) / (flat.sum(0) ** 2).sum())


def test_the_terms_of_a_model_with_every_container_add_up_to_its_gradient():
    cells = [drawn(jaxrnn.Elman.init, 3, 3, seed=seed) for seed in range(2)]
    both = jaxrnn.Bidirectional(cells[0], jaxrnn.Frozen(cells[1]), merge="mean")
    model = jaxrnn.Tied(jaxrnn.Embedding(normal(7, 3)), jaxrnn.Stack((jaxrnn.Residual(both), jnp.cos)))
    ids, lengths = np.array([[1, 2, 3, 4], [6, 5, -1, 99]]), np.array([4, 2])
    terms = analysis.step_gradients(model, ids, lambda *results: total(results), lengths=lengths)
    expected = jax.jit(jax.grad(lambda model: total(jaxrnn.scan(model, ids, lengths=lengths))))(model)
    assert_close(jax.tree.map(lambda leaf: np.sum(leaf, 0), terms), expected)


def test_each_layer_is_named_and_ids_are_measured_at_their_embedding():
    both = jaxrnn.Bidirectional(decay(0.5, (1,)), decay(0.1, (1,)), merge="sum")
    model = jaxrnn.Stack((jaxrnn.Embedding(ones(7, 1)), both))
    flow = analysis.gradient_flow(model, np.array([3, 1, 4]), lambda state, ys: ys[1, 0])
    assert_close(flow.layers, {"layer.layers[1].forward": [0.5, 1, 0], "layer.layers[1].backward": [0, 1, 0.1]})
    assert_close(flow.input, [0.5, 2, 0.1])


def test_a_step_is_replayed_with_its_own_key_and_context():
    def noisy(w, h, x, *, key, context):
        return (jnp.tanh(w * h * context + x * jax.random.normal(key)),) * 2

    cell = jaxrnn.as_cell(noisy, np.float32(0.9), lambda w: 0.0, input_rank=0)
    flow = analysis.gradient_flow(cell, normal(2, 6), key=jax.random.PRNGKey(0), context=np.float32([1, 2]))
    assert float(flow.share.sum()) == pytest.approx(1, abs=1e-4)


def test_the_default_loss_sees_through_a_softmax():
    flow = analysis.gradient_flow(jaxrnn.Stack((decay(0.5, (3,)), jax.nn.softmax)), ones(4, 3))
    assert flow.input[-1] > 0.01


def test_memory_is_linear_in_the_length_and_holds_one_steps_weight_gradient():
    cell = drawn(jaxrnn.Elman.init, 64, 64)

    def temporary_bytes(steps):
        lowered = jax.jit(analysis.gradient_flow).lower(cell, ones(steps, 64))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2000) < 2000 * cell.state_weight.nbytes / 2


def test_memory_horizon():
    horizon = analysis.memory_horizon(decay(0.9), ones(4, 100), lengths=np.array([100, 70, 10, 0]), threshold=0.001)
    assert horizon.tolist() == [65, 65, 9, 0]


def test_an_exploding_gradient_reaches_the_start():
    assert analysis.memory_horizon(decay(10), np.zeros(60, np.float32)) == 59


@pytest.mark.parametrize(
    ("xs", "options", "error", "message"),
    [
        (ones(3), {"loss": lambda state, ys: ys}, ValueError, r"must return a scalar.*shape \(3,\)"),
        (ones(3), {"loss": ones(3)}, TypeError, "loss must be a function"),
        (ones(3), {"threshold": 0}, ValueError, r"must be in \(0, 1\]"),
        (ones(3), {"lengths": 4}, ValueError, "lengths"),
        (ones(3), {"length": 2}, TypeError, "length"),
        (ones(0), {}, ValueError, "no gradient to analyse"),
    ],
)
def test_mistakes(xs, options, error, message):
    with pytest.raises(error, match=message):
        analysis.memory_horizon(decay(0.5), xs, **options)


@pytest.fixture
def axes():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_the_plot_shows_medians_by_steps_back(halving, axes):
    sizes, lag = np.float32([[1e-30, 2, 3], [4, 5, 0], [6, 0, 0]]), np.array([[2, 1, 0], [1, 0, -1], [0, -1, -1]])
    (line,) = analysis.plot_gradient_flow(halving._replace(state=sizes, lag=lag), axes=axes).lines
    np.testing.assert_allclose(line.get_ydata(), [5, 3, 1e-30], rtol=1e-6)
    assert axes.get_yscale() == "log"
    assert axes.get_ylim()[0] < 1e-30


def test_a_gradient_of_zero_can_be_plotted(halving, axes):
    analysis.plot_gradient_flow(halving._replace(weight=np.zeros(3)), "weight", axes=axes).figure.savefig(io.BytesIO())
    assert np.isnan(axes.lines[0].get_ydata()).all()


def test_names_are_drawn_as_they_are_written(halving, axes):
    names = [r"$\bad{$", "_private"]
    analysis.plot_gradient_flow(dict.fromkeys(names, halving), "share", axes=axes)
    analysis.plot_memory_horizon(dict(zip(names, ([1, 5, 6], 9), strict=True)), axes=axes)
    axes.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in (*axes.get_legend().get_texts(), *axes.get_yticklabels())] == names * 2
    assert [bar.get_width() for bar in axes.patches] == [5, 9]


def test_plotting_mistakes(halving, monkeypatch):
    with pytest.raises(ValueError, match="quantity must be one of"):
        analysis.plot_gradient_flow(halving, "lag")
    with pytest.raises(TypeError, match="what gradient_flow returns"):
        analysis.plot_gradient_flow([halving])
    with pytest.raises(TypeError, match="a dict from names"):
        analysis.plot_memory_horizon([3])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"jaxrnn\[plots\]"):
        analysis.plot_gradient_flow(halving)
