"""Whatever JAX can do to the definition, it can do to the fast path, with the same answer."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import user_cells
from support import BACKENDS, assert_close, drawn, normal, total

import jaxrnn

CELL, OTHER = (drawn(jaxrnn.Elman.init, 2, 3, seed=seed) for seed in (0, 1))
ENSEMBLE = jax.tree.map(lambda *weights: np.stack(weights), CELL, OTHER)
LENGTHS = np.int32([4, 2, 0])
XS = np.where((np.arange(4) < LENGTHS[:, None])[..., None], normal(3, 4, 2), np.nan)
MANY_XS = np.stack([XS, 2 * XS])


def scalar(run):
    return lambda cell, xs: total(run(cell, xs))


def gradient(run):
    return jax.grad(scalar(run), (0, 1))


def of_bias(run, cell, xs):
    return lambda bias: total(run(cell.replace(bias=bias), xs))


def in_an_outer_scan(run, cell, xs):
    def loss(cell):
        return jax.lax.scan(lambda sum, xs: (sum + total(run(cell, xs)), None), 0.0, jnp.stack([xs, 2 * xs]))[0]

    return jax.grad(loss)(cell)


def in_a_branch(run, cell, xs):
    return jax.grad(lambda cell: jax.lax.cond(xs[0, 0, 0] < 9, scalar(run), lambda *_: 0.0, cell, xs))(cell)


def linearised_and_transposed(run, cell, xs):
    results, linear = jax.linearize(lambda cell: run(cell, xs), cell)
    return linear(OTHER), jax.linear_transpose(linear, cell)(results)


TRANSFORMATIONS = {
    "jvp": lambda run, cell, xs: jax.jvp(run, (cell, xs), (OTHER, xs)),
    "linearize-and-transpose": linearised_and_transposed,
    "jacfwd": lambda run, cell, xs: jax.jacfwd(run)(cell, xs),
    "jacrev": lambda run, cell, xs: jax.jacrev(run)(cell, xs),
    "hessian": lambda run, cell, xs: jax.hessian(of_bias(run, cell, xs))(cell.bias),
    "grad-of-grad": lambda run, cell, xs: gradient(gradient(run))(cell, xs),
    "grad-of-jvp": lambda run, cell, xs: jax.grad(lambda c: jax.jvp(lambda c: total(run(c, xs)), (c,), (c,))[1])(cell),
    "checkpoint": lambda run, cell, xs: gradient(jax.checkpoint(run))(cell, xs),
    "outer-scan": in_an_outer_scan,
    "cond": in_a_branch,
    "grad-of-state-alone": lambda run, cell, xs: gradient(lambda *a: run(*a)[0])(cell, xs),
    "grad-of-outputs-alone": lambda run, cell, xs: gradient(lambda *a: run(*a)[1])(cell, xs),
    "grad-by-inputs-alone": lambda run, cell, xs: jax.grad(scalar(run), 1)(cell, xs),
    "grad-by-one-weight": lambda run, cell, xs: jax.grad(of_bias(run, cell, xs))(cell.bias),
    "vmap-of-grad-over-data": lambda run, cell, xs: jax.vmap(gradient(run), (None, 0))(cell, MANY_XS),
    "vmap-of-grad-over-weights": lambda run, cell, xs: jax.vmap(gradient(run), (0, None))(ENSEMBLE, xs),
    "grad-of-vmap-over-data": lambda run, cell, xs: gradient(jax.vmap(run, (None, 2)))(cell, jnp.stack([xs, -xs], 2)),
    "grad-of-vmap-over-weights": lambda run, cell, xs: gradient(jax.vmap(run, (0, None)))(ENSEMBLE, xs),
    "nested-vmaps": lambda run, cell, xs: gradient(jax.vmap(jax.vmap(run, (0, None)), (None, 0)))(ENSEMBLE, MANY_XS),
}


def runner(backend):
    return lambda cell, xs: jaxrnn.scan(cell, xs, lengths=LENGTHS, backend=backend)


def by_hand(cell, xs):
    """The same results from no part of the library: JAX's own scan over zero padding."""

    def step(h, item):
        x, live = item
        new = jnp.tanh(jnp.where(live, x, 0) @ cell.input_weight + h @ cell.state_weight + cell.bias[None])
        return jnp.where(live, new, h), jnp.where(live, new, 0)

    state, ys = jax.lax.scan(step, jnp.zeros((3, 3)), (xs.swapaxes(0, 1), (np.arange(4)[:, None] < LENGTHS)[..., None]))
    return state, ys.swapaxes(0, 1)


@functools.cache
def expected(name):
    return jax.jit(functools.partial(TRANSFORMATIONS[name], by_hand))(CELL, XS)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    for backend in "reference", "auto":
        assert_close(jax.jit(functools.partial(TRANSFORMATIONS[name], runner(backend)))(CELL, XS), expected(name))


@pytest.mark.parametrize("name", ["hessian", "nested-vmaps", "vmap-of-grad-over-data"])
def test_transformation_on_the_plan(name):
    assert_close(jax.jit(functools.partial(TRANSFORMATIONS[name], runner("scan")))(CELL, XS), expected(name))


@pytest.mark.parametrize("name", ["checkpoint", "grad-of-state-alone", "jvp"])
def test_transformation_outside_jit(name):
    assert_close(TRANSFORMATIONS[name](runner("auto"), CELL, XS), expected(name))


def test_vmap_over_lengths_alone():
    lengths, xs = np.int32([[4, 2, 0], [1, 3, 4]]), normal(3, 4, 2)
    _, ys = jax.jit(jax.vmap(lambda lengths: jaxrnn.scan(CELL, xs, lengths=lengths)))(lengths)
    assert_close(ys, np.stack([oracles.scan(CELL, xs, lengths=row)[1] for row in lengths]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_closed_over_tracer_gets_its_gradient(backend):
    def loss(w):
        cell = jaxrnn.as_cell(lambda _, h, x: (w * h + x,) * 2, (), lambda _: w, input_rank=0)
        return jaxrnn.scan(cell, jnp.ones(3), backend=backend)[0]

    assert_close(jax.jit(jax.value_and_grad(loss))(0.5), (1.8125, 2.5))  # w**4 + w**2 + w + 1


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


@jax.custom_jvp
def spike(x):
    return jnp.where(x > 0, 1.0, 0.0)


spike.defjvp(lambda primals, tangents: (spike(*primals), 0.25 * tangents[0]))


class Clipped(user_cells.Decay):
    def __call__(self, state, x):
        return (self.w * clip_gradient(state) + x,) * 2


class Spiking(user_cells.Decay):
    def __call__(self, state, x):
        return (spike(self.w * state + x),) * 2


def final_state(cell, xs, backend):
    return jaxrnn.scan(cell, xs, lengths=3, backend=backend)[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_vjp_holds(backend):
    loss = functools.partial(final_state, backend=backend)
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(Clipped(np.float32(3)), np.float32([1, 1, 1, np.nan]))
    assert_close((value, gradients[0].w, gradients[1]), (13, 5, [1, 1, 1, 0]))  # without the rule: 7 and [9, 3, 1, 0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_custom_jvp_holds_in_both_modes(backend):
    def both_modes(cell, xs):
        return [mode(final_state, 1)(cell, xs, backend) for mode in (jax.grad, jax.jacfwd)]

    for slopes in jax.jit(both_modes)(Spiking(np.float32(2)), np.float32([1, 1, 1, np.nan])):
        assert_close(slopes, [0.0625, 0.125, 0.25, 0])


def test_a_custom_rule_that_closes_over_an_array():
    limits = np.float32([0.5, 2])

    @jax.custom_vjp
    def clip(x):
        return x

    clip.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.minimum(cotangent, limits),))
    cell = jaxrnn.as_cell(lambda _, h, x: (3 * clip(h) + x,) * 2, (), lambda _: jnp.zeros(2))
    slopes = jax.jit(jax.grad(lambda xs: jaxrnn.scan(cell, xs)[0].sum()))(normal(2, 2))
    assert_close(slopes, [[0.5, 2], [1, 1]])


def test_stop_gradient_in_a_cell():
    cell = jaxrnn.as_cell(lambda _, h, x: (jax.lax.stop_gradient(h) + x,) * 2, (), lambda _: 0.0, input_rank=0)
    assert_close(jax.jit(jax.grad(lambda xs: jaxrnn.scan(cell, xs)[0]))(normal(3)), [0, 0, 1])


def test_a_cell_with_a_while_loop_has_forward_mode():
    def step(_, h, x):
        return (jax.lax.while_loop(lambda h: h > 1, lambda h: h / 2, h + x),) * 2

    cell, xs = jaxrnn.as_cell(step, (), lambda _: 0.0, input_rank=0), np.float32([3, 1])
    results = jax.jit(lambda xs: jax.jvp(lambda xs: jaxrnn.scan(cell, xs)[1], (xs,), (jnp.ones(2),)))(xs)
    assert_close(results, ([0.75, 0.875], [0.25, 0.625]))


def test_a_side_effect_happens_once_for_each_step():
    seen = []

    def step(_, h, x):
        jax.debug.callback(lambda h: seen.append(float(h)), h)
        return h + x, h

    jaxrnn.scan(jaxrnn.as_cell(step, (), lambda _: 0.0, input_rank=0), np.float32([1, 2, 3]))
    jax.effects_barrier()
    assert sorted(seen) == [0, 1, 3]


@pytest.mark.parametrize("backend", ["scan", "auto"])
def test_disable_jit(backend):
    with jax.disable_jit():
        results = jax.value_and_grad(final_state, 1)(user_cells.Decay(np.float32(0.5)), np.ones(4, np.float32), backend)
    assert_close(results, (1.75, [0.25, 0.5, 1, 0]))


def test_debug_nans_raises_on_a_nan_and_only_then():
    cell = user_cells.Decay(np.float32(0.5))
    with jax.debug_nans():
        assert_close(jax.grad(final_state, 1)(cell, np.ones(4, np.float32), "auto"), [0.25, 0.5, 1, 0])
        with pytest.raises(FloatingPointError, match="nan"):
            jax.block_until_ready(jaxrnn.scan(cell, np.float32([np.inf, -np.inf, 1, 1])))


def test_export_of_a_gradient():
    exported = jax.export.export(jax.jit(gradient(runner("auto"))))(CELL, XS)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(CELL, XS), expected("checkpoint"))


def test_export_with_any_batch_and_length():
    batch, steps = jax.export.symbolic_shape("batch, steps")
    shapes = jax.ShapeDtypeStruct((batch, steps, 2), jnp.float32), jax.ShapeDtypeStruct((batch,), jnp.int32)
    exported = jax.export.export(jax.jit(lambda xs, lengths: jaxrnn.scan(CELL, xs, lengths=lengths)))(*shapes)
    assert_close(exported.call(XS, LENGTHS), oracles.scan(CELL, XS, lengths=LENGTHS))
