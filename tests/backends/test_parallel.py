"""The associative scan, for cells whose new state is an elementwise affine function of the old."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn.backends import unrolled


def decay(weight):
    return jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, np.float32(weight), lambda w: jnp.zeros(1))


@pytest.mark.parametrize(("kind", "reverse"), [(jaxrnn.MinGRU, False), (jaxrnn.MinLSTM, True), (jaxrnn.LRU, True)])
def test_values_and_gradients_with_lengths_masks_and_resets(kind, reverse):
    cell, xs, rng = drawn(kind.init, 3, 4), normal(4, 7, 3), np.random.default_rng(0)
    options = {"lengths": np.array([7, 0, 3, 6]), "mask": rng.random((4, 7)) < 0.7, "resets": rng.random((4, 7)) < 0.2}
    xs[~options["mask"]] = np.nan
    state = jax.tree.map(lambda leaf: normal(*leaf.shape), jaxrnn.initial_state(cell, 4))

    def results(backend):
        def loss(cell, xs, state):
            results = jaxrnn.scan(cell, xs, state=state, reverse=reverse, backend=backend, **options)
            return total(results), results

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(cell, xs, state)

    assert_close(results("parallel"), results("reference"))


def test_nan_stops_at_a_reset():
    xs = np.float32([1, np.nan, 2, 4, 8])[:, None]
    _, ys = jaxrnn.scan(decay(0.5), xs, resets=np.array([0, 0, 0, 1, 0]), backend="parallel")
    np.testing.assert_array_equal(ys.ravel(), [1, np.nan, np.nan, 4, 10])


def both_ways(cell, xs, **options):
    """Outputs and their gradients on "parallel", and then by the definition."""

    def results(backend):
        ys, pull_back = jax.vjp(lambda xs: jaxrnn.scan(cell, xs, backend=backend, **options)[1], xs)
        return ys, pull_back(xs)

    return jax.jit(lambda: (results("parallel"), results("reference")))()


def test_slopes_that_overflow_together_do_no_harm_in_either_direction():
    xs = np.zeros((140, 1), np.float32)
    xs[-2:] = 1
    (ys, _), _ = both_ways(decay(4), xs)
    np.testing.assert_array_equal(ys.ravel(), [0] * 138 + [1, 5])
    (_, (gradient,)), _ = both_ways(decay(4), xs[::-1])
    np.testing.assert_array_equal(gradient.ravel(), [5, 1] + [0] * 138)


@pytest.mark.parametrize(
    ("start", "slopes", "offset"),
    [(1, [2] * 32, -1), (1e30, [1, 1e-30, 1e-30, 1e30, 1], 0), (np.inf, [1e-30] * 5, 0)],
    ids=["cancelling", "underflowing", "infinite"],
)
def test_finite_results_are_right_too(start, slopes, offset):
    cell = jaxrnn.as_cell(lambda _, h, x: (x * h + offset,) * 2, (), lambda _: jnp.float32([start]))
    xs = np.float32(slopes)[:, None]
    expected = [*itertools.accumulate(xs, lambda h, x: x * h + offset, initial=np.float32([start]))][1:]
    np.testing.assert_allclose(jaxrnn.scan(cell, xs, backend="parallel")[1], expected, rtol=1e-6)


def test_one_copy_that_needs_the_loop_gets_it_under_vmap():
    xs = np.float32([0] * 139 + [1])[:, None]
    run = jax.jit(jax.vmap(lambda weight: jaxrnn.scan(decay(0).replace(params=weight), xs, backend="parallel")[0]))
    assert_close(run(np.float32([0.5, 4])), [[1], [1]])
    assert "stablehlo.case" in run.lower(np.float32([0.5, 4])).as_text(), "only one branch runs"


@pytest.mark.parametrize("kind", [jaxrnn.MinGRU, jaxrnn.LRU])
def test_tame_cells_never_take_the_loop(kind, monkeypatch):
    steps = unrolled.run
    monkeypatch.setattr(unrolled, "run", lambda *given: jax.tree.map(lambda a: a * np.nan, steps(*given)))
    xs = normal(2, 9, 3)
    xs[1, 6:] = np.nan
    assert_close(*both_ways(drawn(kind.init, 3, 3), xs, lengths=np.int32([9, 6])))


def test_a_slope_of_zero_has_a_gradient():
    gradient = jax.grad(lambda cell: jaxrnn.scan(cell, np.float32([[3], [5], [7]]), backend="parallel")[1].sum())
    assert gradient(decay(0)).params == 3 + 5


def test_encode_takes_an_output_that_is_not_affine():
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x, jnp.square(h + x)), (), lambda _: jnp.zeros(1))
    xs = np.float32([[[1], [2], [9]], [[9], [9], [9]]])
    assert_close(jaxrnn.encode(cell, xs, lengths=[2, 0], backend="parallel"), [[9], [0]])


def test_a_slow_average_keeps_the_digits_of_its_rate():
    cell = jaxrnn.as_cell(lambda rate, h, x: (h + rate * (x - h), ()), np.float32(1e-5), lambda _: jnp.ones(1))
    state, _ = jaxrnn.scan(cell, np.zeros((30_000, 1), np.float32), backend="parallel")
    assert_close(state, [(1 - 1e-5) ** 30_000])


def test_differences_of_large_inputs_do_not_cancel():
    def step(_, state, x):
        trend = 0.9 * state[1] + (x - state[0])
        return (x, trend), trend

    cell = jaxrnn.as_cell(step, (), lambda _: (jnp.float32(1e6), jnp.float32(0)), input_rank=0)
    xs = np.float32(1e6) + np.arange(1, 41, dtype=np.float32) / 8
    assert_close(jaxrnn.scan(cell, xs, backend="parallel")[1], (1 - 0.9 ** np.arange(1, 41)) / 0.8)


def test_it_stays_accurate_over_100_000_steps():
    from scipy import signal

    weight, xs = np.float32(0.999), normal(100_000, 1)
    exact = signal.lfilter([1], [1, -float(weight)], xs.astype(np.float64), axis=0)
    assert np.abs(jaxrnn.scan(decay(weight), xs, backend="parallel")[1] - exact).max() < 5e-5 * np.abs(exact).max()


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda w, h, x: h @ w + x, "dot_general"),
        (lambda w, h, x: jnp.tanh(h + x), "tanh"),
        (lambda w, h, x: h * h + x, "mul"),
        (lambda w, h, x: x / h, "div"),
        (lambda w, h, x: h[::-1] + x, "rev"),
    ],
)
def test_other_cells_are_refused_with_the_cause(step, cause):
    cell = jaxrnn.as_cell(lambda *args: (step(*args),) * 2, normal(2, 2), lambda _: jnp.ones(2))
    with pytest.raises(ValueError, match=f"parallel.*through {cause}"):
        jaxrnn.scan(cell, normal(4, 2), backend="parallel")


def test_taking_the_real_part_of_a_complex_state_is_refused():
    def step(_, h, x):
        return jax.lax.convert_element_type(h, np.float32).astype(np.complex64) * 1j + x, ()

    cell = jaxrnn.as_cell(step, (), lambda _: jnp.ones(2, np.complex64))
    with pytest.warns(np.exceptions.ComplexWarning), pytest.raises(ValueError, match="through convert_element_type"):
        jaxrnn.scan(cell, np.ones((3, 2), np.complex64), backend="parallel")
