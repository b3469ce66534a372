"""What accelerators run without a kernel. The CPU runs a few cases in their stead, and a device or a soak runs all."""

import os

import catalog
import conformance
import jax
import numpy as np
import optax
import pytest
from jax.interpreters import mlir
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn.core import lowering, primitive

CASES, MAPPED = [("Elman", 26, True), ("MinGRU", 65, False)], [("Elman", "auto")]
if os.environ.get("JAXRNN_SOAK") or jax.default_backend() != "cpu":
    MAPPED += [("MinGRU", "parallel")]
    CASES += [("GRU", 67, True), ("LSTM", 64, False)]
    CASES += [(e.name, 70 if e.linear else 19, bool(index % 2)) for index, e in enumerate(catalog.ENTRIES)]


@pytest.fixture(scope="module", autouse=True)
def _as_on_an_accelerator():
    jax.clear_caches()
    mlir.register_lowering(primitive.loop_p, lowering.portably, platform="cpu")
    yield
    mlir.register_lowering(primitive.loop_p, lowering.for_cpu, platform="cpu")
    jax.clear_caches()


@pytest.mark.parametrize(("name", "steps", "reverse"), CASES)
def test_values_and_gradients(name, steps, reverse):
    entry, rng = catalog.BY_NAME[name], np.random.default_rng(0)
    flags = {"mask": rng.random((3, steps)) < 0.8, "resets": rng.random((3, steps)) < 0.1}
    problem = conformance.draw_problem(entry, flags=flags | {"lengths": np.int32([steps, 0, steps - 5])})
    conformance.check(entry.layer, problem, backend="auto", reverse=reverse)


@pytest.mark.parametrize(("name", "backend"), MAPPED)
def test_under_vmap_and_shard_map(name, backend):
    xs = normal(4, 17, catalog.INPUT)
    layers = jax.tree.map(lambda weight: np.stack([weight, -weight]), catalog.BY_NAME[name].layer)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))

    def gradient(backend):
        @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
        def outputs(layer, xs):
            return jaxrnn.scan(layer, xs, backend=backend)[1]

        return jax.jit(jax.vmap(jax.grad(lambda layer: total(outputs(layer, xs)))))(layers)

    assert_close(gradient(backend), gradient("reference"))


@pytest.mark.parametrize(
    ("rows", "steps", "copies", "scans"),
    [(4, 64, 1, 2), (4, 63, 1, 0), (2**14, 64, 1, 0), (4, 64, 2**12, 0), (2**13, 2**10, 1, 0)],
    ids=["both ways", "short", "busy", "busy under vmap", "too much memory"],
)
def test_where_auto_takes_the_associative_scan(rows, steps, copies, scans):
    cell = drawn(jaxrnn.MinGRU.init, 3, 8)
    cells = jax.tree.map(lambda weight: jax.ShapeDtypeStruct((copies, *weight.shape), weight.dtype), cell)
    gradient = jax.vmap(jax.grad(lambda cell, xs: total(jaxrnn.scan(cell, xs))), (0, None))
    program = jax.jit(gradient).lower(cells, jax.ShapeDtypeStruct((rows, steps, 3), np.float32))
    assert program.as_text().count("stablehlo.case") == scans


@pytest.mark.parametrize("stored_as", ["bfloat16", "float32"])
def test_auto_keeps_the_order_of_a_half_precision_sum(stored_as):
    def step(_, h, x):
        return ((h.astype(x.dtype) + x).astype(stored_as),) * 2

    cell = jaxrnn.as_cell(step, (), lambda _: np.zeros(1, stored_as))
    assert "stablehlo.case" not in jax.jit(jaxrnn.scan).lower(cell, np.ones((512, 1), "bfloat16")).as_text()


def test_fit_hands_its_options_to_the_compiler():
    def fit(**options):
        def loss(model, batch, key):
            return jaxrnn.l2_loss(jaxrnn.scan(model, batch)[1], batch)

        return jaxrnn.fit(drawn(jaxrnn.Linear.init, 2, 2), loss, optax.sgd(0.1), [normal(3, 4, 2)], epochs=2, **options)

    assert_close(fit(compiler_options=jaxrnn.cuda_graph_options()).model, fit().model)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_nonsense"):
        fit(compiler_options={"xla_nonsense": 1})
    with pytest.raises(TypeError, match="must be a dict"):
        fit(compiler_options=jaxrnn.cuda_graph_options)
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_nonsense"):
        jaxrnn.training.evaluate(np.ones(()), lambda w, *_: w, [0], compiler_options={"xla_nonsense": 1})
