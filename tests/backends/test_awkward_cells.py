"""Cells and transformations that a compiler is apt to get wrong, against the definition or NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from random_operations import identity_with_rule
from support import assert_close, is_inexact, normal, total

import jaxrnn
from jaxrnn.backends.cpu import translate

PARAMS = {"u": normal(3, 3) / 2, "w": normal(3, 3, seed=1) / 2}
XS, LENGTHS = normal(2, 4, 3), np.int32([4, 2])
clipped_gradient = identity_with_rule(lambda cotangent: jnp.clip(cotangent, -1, 1))


def elman(params, h, x):
    return jnp.tanh(x @ params["u"] + h @ params["w"])


def zeros(_):
    return jnp.zeros(3)


def cell_of(new_state):
    """The cell that outputs its new state."""
    return jaxrnn.as_cell(lambda params, h, x: (new_state(params, h, x),) * 2, PARAMS, zeros)


def gradients(cell, backend, xs=XS, counted=lambda results: results, **options):
    """Of the `counted` results, with all the results beside them."""

    def loss(cell, xs):
        results = jaxrnn.scan(cell, xs, lengths=LENGTHS, backend=backend, **options)
        return total([*filter(is_inexact, jax.tree.leaves(counted(results)))]), results

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(cell, xs)


def constants_as_results(params, state, x):
    h, scale, bias = state
    return (elman(params, h, x) * scale + bias, 2.0, params["w"][0]), (1.0, params["w"], x, bias, True)


def tied_maxima(params, h, x):
    scores = h[:, None] + jnp.round(params["w"])
    return scores.max(0) + jnp.round(x) + jnp.maximum(h, 0), scores.argmax(0)


def row_chosen_by_the_state(params, h, x):
    return elman(params, h, x) + params["w"][h.argmax()], h > 0


AWKWARD = {
    "constants as results": (constants_as_results, lambda _: (jnp.zeros(3), 1.0, jnp.ones(3))),
    "tied maxima": (tied_maxima, zeros),
    "row chosen by the state": (row_chosen_by_the_state, zeros),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_values_and_gradients(name):
    step, start = AWKWARD[name]
    cell = jaxrnn.as_cell(step, PARAMS, start)
    assert_close(gradients(cell, "auto"), gradients(cell, "reference"))


def test_a_product_of_booleans_is_a_boolean():
    def spread(edges, active, x):
        active = (active > 0) | (x > 0)
        return ((active @ (edges > 0)).astype(np.float32) + jnp.dot(active, active).astype(np.float32),) * 2

    _, ys = jaxrnn.scan(jaxrnn.as_cell(spread, np.ones((3, 3), np.float32), zeros), np.ones((2, 3), np.float32))
    assert_close(ys, np.full((2, 3), 2.0))


def test_a_float_that_is_written_as_its_bits():
    scaled = jax.custom_jvp(lambda x: x * lax.bitcast_convert_type(np.int32(0x3F000000), np.float32))
    scaled.defjvps(lambda tangent, *_: tangent / 2)
    assert_close(jaxrnn.scan(cell_of(lambda _, h, x: scaled(h + x)), XS[0, :2])[0], XS[0, 0] / 4 + XS[0, 1] / 2)


def test_an_integer_literal_inside_a_custom_rule_takes_the_kernel():
    floored = jax.custom_jvp(lambda x: jnp.where(x > 0, x, -1))
    floored.defjvps(lambda tangent, *_: tangent)
    _, ys = jaxrnn.scan(cell_of(lambda _, h, x: floored(0 * h + x)), XS, backend="kernel")
    assert_close(ys, np.where(XS > 0, XS, -1))


def test_a_broadcast_that_also_transposes():
    def step(_, h, x):
        return x, lax.broadcast_in_dim(jnp.outer(h, x), (2, 3, 3), (2, 1))

    _, ys = jaxrnn.scan(jaxrnn.as_cell(step, (), zeros), XS[0], backend="kernel")
    assert_close(ys[1], np.stack([np.outer(XS[0, 1], XS[0, 0])] * 2))


def norm_as_output(params, h, x):
    new = elman(params, h, x)
    return new, (new, jnp.linalg.norm(h))


def norm_in_state(params, state, x):
    new = elman(params, state[0], x)
    return (new, state[1] + jnp.linalg.norm(state[0])), (new,)


@pytest.mark.parametrize(
    ("step", "start"),
    [(norm_as_output, zeros), (norm_in_state, lambda _: (jnp.zeros(3), 0.0))],
    ids=["output", "state"],
)
def test_an_unused_result_adds_no_gradient_where_it_is_singular(step, start):
    xs = np.concatenate([np.zeros_like(XS[:, :1]), XS[:, 1:]], 1)  # the state is zero after the first step too
    actual, _ = gradients(jaxrnn.as_cell(step, PARAMS, start), "auto", xs, lambda results: results[1][0])
    expected, _ = gradients(cell_of(elman), "reference", xs, lambda results: results[1])
    assert_close(actual[1], expected[1])
    assert_close(actual[0].params, expected[0].params)


def infinite_output(params, h, x):
    new = elman(params, h, x)
    return new, (new, x @ (params["w"] + jnp.inf), x @ params["w"])


def infinite_threshold(params, h, x):
    sizes = jnp.abs(h) + 1
    new = jnp.where(sizes @ (params["w"] + jnp.inf) > 0, jnp.tanh(sizes @ params["u"] + x), 0.0)
    return new, (new,)


def rule_on_a_norm(params, h, x):
    new = elman(params, h, x)
    return new, (new, clipped_gradient(jnp.linalg.norm(new - new)))


cut_off = jax.custom_vjp(lambda x: jnp.nan_to_num(x, posinf=1, neginf=-1))
cut_off.defvjp(lambda x: (cut_off(x), None), lambda *_: (None,))


def infinite_behind_a_rule(params, h, x):
    new = elman(params, h, x) + cut_off(h @ np.full((3, 3), np.inf, np.float32))
    return new, (new,)


@pytest.mark.parametrize("step", [infinite_output, infinite_threshold, infinite_behind_a_rule, rule_on_a_norm])
def test_what_gets_no_cotangent_may_be_infinite(step):
    def slopes(backend):
        cell = jaxrnn.as_cell(step, PARAMS, zeros)
        return gradients(cell, backend, counted=lambda results: results[1][::2])[0]

    assert_close(slopes("auto"), slopes("reference"))


def test_a_large_weight_that_only_an_unused_output_reads_has_a_zero_gradient():
    def step(params, h, x):
        new = elman(params, h, x)
        return new, clipped_gradient(new @ params["large"])

    cell = jaxrnn.as_cell(step, PARAMS | {"large": normal(3, 1500)}, zeros)
    actual, expected = (
        gradients(cell, name, counted=lambda results: results[0])[0] for name in ("kernel", "reference")
    )
    assert_close(actual, expected)
    assert not actual[0].params["large"].any()


def test_a_single_step_carries_no_cotangent_to_an_unused_state():
    def step(_, state, x):
        return (state[0] * x + state[1], jnp.linalg.norm(x - x)), ()

    cell = jaxrnn.as_cell(step, (), lambda _: (jnp.ones(3), 0.0))
    assert_close(jax.jit(jax.grad(lambda xs: jaxrnn.scan(cell, xs)[0][0].sum()))(XS[0, :1]), np.ones((1, 3)))


def test_matmuls_that_share_a_vector_and_a_fate_are_joined():
    def step(params, state, x):
        h, c = state
        c = c + jax.nn.relu(h @ params["w"] + x)
        return (c * jax.nn.sigmoid(h @ params["u"]), c), c

    cell = jaxrnn.as_cell(step, PARAMS, lambda _: (jnp.zeros(3),) * 2)
    assert str(jax.make_jaxpr(jaxrnn.scan)(cell, XS)).count("dot_general") == 1


def test_empty_slices_of_a_value_of_width_one():
    cell = jaxrnn.as_cell(
        lambda _, h, x: (jnp.append(jnp.roll(h, 1)[1:], h * x[0] + 1),) * 2, (), lambda _: jnp.ones(1)
    )
    assert_close(gradients(cell, "kernel"), gradients(cell, "reference"))


def test_a_short_step_that_needs_much_code_goes_to_scan(monkeypatch):
    def centred_often(_, h, x):
        for _ in range(20):
            h = h - h.mean() + x  # each mean computes the whole chain again
        return h

    monkeypatch.setattr(translate, "MOST_NODES", 300)
    (entry,) = jaxrnn.explain(cell_of(centred_often), XS).entries
    assert entry.backend == "scan"
    assert "up to 300 vector operations" in entry.reason


def test_a_rule_on_the_context_holds_at_each_step():
    def step(_, h, x, *, context):
        return (h + x * clipped_gradient(context),) * 2

    cell = jaxrnn.as_cell(step, (), lambda _: 0.0, input_rank=0)
    slope = jax.jit(jax.grad(lambda context: jaxrnn.scan(cell, np.float32([5, 0.5, 5]), context=context)[0]))(1.0)
    assert_close(slope, 1 + 0.5 + 1)


def test_a_callback_never_sees_the_padding():
    seen = []

    def record(value):
        seen.append(np.array(value))
        return value

    cell = cell_of(lambda _, h, x: jax.pure_callback(record, h, h + x, vmap_method="expand_dims"))
    xs = np.where((np.arange(4) < LENGTHS[:, None])[..., None], XS, np.float32("inf"))
    state, _ = jaxrnn.scan(cell, xs, lengths=LENGTHS)
    assert_close(state, np.stack([XS[0].sum(0), XS[1, :2].sum(0)]))
    assert np.isfinite(seen).all()


def test_vmap_over_nothing():
    def loss(cell, xs):
        return total(jaxrnn.scan(cell, xs))

    slopes = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(cell_of(elman), np.zeros((0, *XS.shape), np.float32))
    assert slopes.params["w"].shape == (0, 3, 3)


def test_a_pull_back_can_be_transposed():
    """Linear solvers such as `bicgstab` do this to a Gauss-Newton product."""

    def run(xs, backend="auto"):
        return jaxrnn.scan(cell_of(elman), xs, lengths=LENGTHS, backend=backend)[1]

    def transposed(xs):
        ys, pull_back = jax.vjp(run, xs)
        return jax.linear_transpose(pull_back, ys)((xs,))[0]

    expected = jax.jit(lambda xs: jax.jvp(lambda xs: run(xs, "reference"), (xs,), (xs,))[1])(XS)
    assert_close(jax.jit(transposed)(XS), expected)


def test_a_cell_that_is_not_linear_cannot_be_transposed():
    with pytest.raises(NotImplementedError, match="tanh"):
        jax.linear_transpose(lambda xs: jaxrnn.scan(cell_of(elman), xs)[1], XS)(XS)


def test_a_linear_cell_can_be_transposed():
    summing = cell_of(lambda _, h, x: h + x)
    (slopes,) = jax.jit(jax.linear_transpose(lambda xs: jaxrnn.scan(summing, xs)[1], XS))(XS)
    assert_close(slopes, np.cumsum(XS[:, ::-1], 1)[:, ::-1])


@jax.custom_vjp
def finite_gradients(pair):
    return pair


def zeros_unless_finite(_, pair):
    is_finite = jnp.isfinite(pair[0]).all() & jnp.isfinite(pair[1]).all()
    return (tuple(jnp.where(is_finite, part, 0) for part in pair),)


finite_gradients.defvjp(lambda pair: (pair, None), zeros_unless_finite)


def test_a_rule_that_is_not_linear_sees_zeros_for_an_unused_result():
    cell = jaxrnn.as_cell(lambda _, h, x: finite_gradients((h + x, h * x)), (), zeros)
    slopes = jax.jit(jax.grad(lambda xs: jaxrnn.scan(cell, xs)[0].sum()))(XS)
    assert_close(slopes, np.ones_like(XS))
