"""The GPU kernel's values and gradients: on a Hopper device if there is one, and else in the interpreter."""

import re

import catalog
import conformance
import hopper
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from random_cells import SOAK
from support import assert_close, drawn, normal, total, widened

import jaxrnn
from jaxrnn.backends.gpu import maths, placement
from jaxrnn.backends.gpu.placement import Parts
from jaxrnn.plan import equations as eq

pytestmark = hopper.needs_new_jax
THOROUGH = SOAK or hopper.IS_PRESENT
BFLOAT16 = "BF16_BF16_F32"

REFUSED = {
    "shuffling": "has no reduce_max",
    "attending": "has no matmul of shapes",
    "fast-weights": "has no [a-z_]* of .*int32",
    "sorting": "has no sort",
}
QUICK = (
    "GRU-reset-before",
    "LayerNormLSTM",
    "ProjectedLSTM",
    "SLSTM",
    "stack-as-cell",
    "decay",
    "pytrees",
    "conditioned",
)
TAKEN = [e.name for e in catalog.ENTRIES if e.name not in REFUSED and jax.tree.leaves(e.layer.initial_state())]


@pytest.fixture(autouse=True)
def _float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def placements(monkeypatch):
    """Those of the kernels that the test builds."""
    seen, place = [], placement.place
    monkeypatch.setattr(placement, "place", lambda program: seen.append(place(program)) or seen[-1])
    return seen


def scanned(cell, xs, **options):
    return hopper.run(lambda cell, xs: jaxrnn.scan(cell, xs, backend="kernel", **options), cell, xs)


@pytest.mark.parametrize("name", TAKEN if THOROUGH else QUICK)
def test_with_state_lengths_mask_and_resets(name):
    entry = catalog.BY_NAME[name]
    problem = conformance.draw_problem(entry)
    conformance.check(entry.layer, problem, backend="kernel", reverse=len(name) % 2 == 1, run=hopper.run)


@pytest.mark.parametrize("name", TAKEN if THOROUGH else ["LSTM"])
def test_reversed_and_time_major_without_padding(name):
    entry = catalog.BY_NAME[name]
    problem = conformance.draw_problem(entry, ())
    conformance.check(entry.layer, problem, backend="kernel", reverse=True, time_major=True, run=hopper.run)


@pytest.mark.parametrize("name", REFUSED)
def test_explain_names_what_is_in_the_way(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    entry = catalog.BY_NAME[name]
    (line,) = jaxrnn.explain(entry.layer, **conformance.draw_problem(entry), backend="kernel").entries
    assert re.search(f"the GPU kernel {REFUSED[name]}", line.reason)


def test_explain_gives_the_kernel_only_when_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    cell, xs = catalog.BY_NAME["LSTM"].layer, normal(2, 4, 3)
    lines = [jaxrnn.explain(cell, xs, backend=backend).entries[0] for backend in ("kernel", "auto")]
    assert [(line.backend, line.gradient_backend) for line in lines] == [("kernel", "kernel"), ("scan", "scan")]


# The cell, its width, the matmul precision, how its parts are placed, and whether weights are streamed.
WIDE = [
    ("LSTM", 100, BFLOAT16, Parts.BLOCK, False),
    ("LSTM", 130, "default", Parts.CLUSTER, False),
    ("GRU", 70, "highest", Parts.CLUSTER, True),
    ("LRU", 130, "highest", Parts.APART, False),
]
WIDER = [
    ("Elman", 256, BFLOAT16, Parts.BLOCK, False),
    ("LayerNormLSTM", 100, "highest", Parts.CLUSTER, True),
    ("ProjectedLSTM", 200, "default", Parts.CLUSTER, True),
    ("LSTM", 256, BFLOAT16, Parts.CLUSTER, False),
    ("LSTM", 256, "highest", Parts.CLUSTER, True),
    ("LSTM", 512, BFLOAT16, Parts.CLUSTER, True),
    ("GRU", 512, "default", Parts.CLUSTER, True),
]
TOLERANCES = {BFLOAT16: 2e-2, "default": 3e-3, "highest": 2e-5}  # of the largest value in each array


@pytest.mark.parametrize(("name", "width", "precision", "parts", "streams"), WIDE + WIDER * THOROUGH)
def test_a_layer_of_several_parts(name, width, precision, parts, streams, placements):
    """A device gets the sizes that users have, and runs twice, since a race seldom gives the same bits again."""
    batch, steps = (61, 300) if hopper.IS_PRESENT else (9, 3)
    cell = getattr(jaxrnn, name).init(jax.random.key(0), 5, width, *[90] * (name == "ProjectedLSTM"))
    rng, xs = np.random.default_rng(0), normal(batch, steps, 5)
    options = {"lengths": rng.integers(1, steps + 1, batch), "resets": rng.random((batch, steps)) < 0.1}

    def gradients(backend):
        def loss(cell, xs):
            results = jaxrnn.scan(cell, xs, backend=backend, **options)
            return total(results), results

        return jax.grad(loss, (0, 1), has_aux=True)

    expected = widened(jax.jit(gradients("reference"))(cell, xs))
    with jax.default_matmul_precision(precision):
        actual, *again = (hopper.run(gradients("kernel"), cell, xs) for _ in range(1 + hopper.IS_PRESENT))
    assert {placed.parts for placed in placements} == {parts}
    assert any(any(placed.streamed) for placed in placements) == streams
    scales = jax.tree.map(lambda array: np.abs(array).max() or 1, expected)
    assert_close(
        *(jax.tree.map(np.divide, tree, scales) for tree in (widened(actual), expected)), TOLERANCES[precision]
    )
    for repeat in again:
        assert_close(repeat, actual, tolerance=0)


def multiplying(weight):
    """A cell that multiplies its state by `weight`."""
    return jaxrnn.as_cell(lambda w, h, _: (h @ w, ()), weight, lambda w: jnp.zeros(len(w), w.dtype), input_rank=0)


@pytest.mark.parametrize(("precision", "bits"), [(BFLOAT16, 7), ("F16_F16_F32", 10), ("default", 10), ("highest", 23)])
def test_factors_are_rounded_as_the_matmul_precision_says(precision, bits):
    weight, state = normal(40, 40), normal(3, 40)
    with jax.default_matmul_precision(precision):
        actual, _ = scanned(multiplying(weight), np.zeros((3, 1)), state=state)
    state, weight = widened([lax.reduce_precision(factor, 8, bits) for factor in (state, weight)])
    assert_close(actual, state @ weight, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
def test_infinities_and_nans_pass_through_a_matmul_in_their_own_rows():
    weight, state = normal(5, 5), normal(4, 5)
    state[0, 1], state.view(np.uint32)[2, 3] = np.inf, 0x7FFFFFFF  # the NaN that a GPU makes
    actual, _ = scanned(multiplying(weight), np.zeros((4, 1)), state=state)
    np.testing.assert_allclose(actual, state @ weight, atol=1e-5)


def test_the_largest_float_is_not_rounded_to_infinity():
    cell = jaxrnn.as_cell(lambda w, h, _: (h @ w + h[0] / 4, ()), np.eye(3, dtype="f") / 2, jnp.diag, input_rank=0)
    state = np.full(3, np.finfo(np.float32).min)
    np.testing.assert_allclose(scanned(cell, np.zeros(1), state=state)[0], 0.75 * state, rtol=1e-3)


def test_a_choice_of_three_is_refused():
    def step(_, h, x):
        return lax.select_n(np.int32(1), h, h + x, 3 * h), ()

    with pytest.raises(Exception, match="the GPU kernel has no select_n of int32"):
        scanned(jaxrnn.as_cell(step, (), lambda _: np.ones(3, np.float32)), normal(2, 3))


def test_half_precision_weights_and_state():
    weight, state = (normal(*shape).astype(jnp.bfloat16) / 4 for shape in ((20, 20), (3, 20)))
    actual, _ = scanned(multiplying(weight), np.zeros((3, 2)), state=state)
    for _ in range(2):
        state = (widened(state) @ widened(weight)).astype(jnp.bfloat16)
    assert actual.dtype == jnp.bfloat16
    assert_close(actual, state, tolerance=1e-6)


def test_every_elementwise_function_agrees_with_xla():
    cell, state = hopper.every_function()
    used = {equation.primitive.name for equation in eq.trace(cell, state, 0).equations}
    assert maths.FUNCTIONS.keys() - used <= {"one_minus_square", "fma", "log2"}  # which only newer versions of JAX have
    actual, _ = scanned(cell, np.zeros((2, 1)), state=state)
    with jax.default_device(jax.devices("cpu")[0]):  # on a GPU, XLA skips a rounding that is followed by a widening
        expectations, _ = jax.jit(cell)(state, 0)
    for name, (expected, _) in expectations.items():
        np.testing.assert_allclose(actual[name][0], expected, rtol=1e-5, atol=1e-37, err_msg=name)


def test_an_ensemble_under_vmap():
    cells = jax.tree.map(lambda *w: np.stack(w), *(drawn(jaxrnn.Elman.init, 3, 5, seed=seed) for seed in range(2)))
    xs = normal(2, 3, 3)

    def gradients(backend):
        return jax.vmap(jax.grad(lambda cell: total(jaxrnn.scan(cell, xs, backend=backend))))

    assert_close(hopper.run(gradients("kernel"), cells), jax.jit(gradients("reference"))(cells))


@pytest.mark.skipif(hopper.IS_PRESENT, reason="only the interpreter detects races")
def test_the_interpreter_notices_parts_that_do_not_meet(monkeypatch):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    arrived, wait = [], plgpu.barrier_wait
    monkeypatch.setattr(plgpu, "barrier_arrive", arrived.append)
    monkeypatch.setattr(plgpu, "barrier_wait", lambda barrier: barrier in arrived or wait(barrier))
    with jax.default_matmul_precision(BFLOAT16), pytest.raises(Exception, match="RACE DETECTED"):
        scanned(multiplying(normal(70, 70)), np.zeros((1, 2)))
