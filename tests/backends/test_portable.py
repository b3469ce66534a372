"""What accelerators run without a kernel: its values, here on any device, and its program, compiled for an H100."""

import catalog
import conformance
import jax
import numpy as np
import pytest
from jax.interpreters import mlir
from support import assert_close, normal, total

import jaxrnn
from jaxrnn.core import lowering, primitive


@pytest.fixture(scope="module", autouse=True)
def _as_on_an_accelerator():
    """Lowers loops for the CPU as they are lowered for a TPU."""
    jax.clear_caches()
    mlir.register_lowering(primitive.loop_p, lowering.portably, platform="cpu")
    yield
    mlir.register_lowering(primitive.loop_p, lowering.for_cpu, platform="cpu")
    jax.clear_caches()


def long_problem(entry, steps, options=conformance.OPTIONS):
    rng = np.random.default_rng(0)
    flags = {"mask": rng.random((3, steps)) < 0.8, "resets": rng.random((3, steps)) < 0.1}
    return conformance.draw_problem(entry, options, flags | {"lengths": np.int32([steps, 0, steps - 5])})


def loops(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("stablehlo.while")


@pytest.mark.parametrize(
    ("name", "steps", "reverse"), [("LSTM", 26, False), ("conditioned", 17, True), ("GRU", 16, True)]
)
def test_unrolled_values_and_gradients(name, steps, reverse):
    entry = catalog.BY_NAME[name]
    conformance.check(entry.layer, long_problem(entry, steps), backend="auto", reverse=reverse)


def test_unrolled_under_vmap_and_shard_map():
    layer, xs = catalog.BY_NAME["Elman"].layer, normal(4, 19, catalog.INPUT)
    layers = jax.tree.map(lambda weight: np.stack([weight, -weight]), layer)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("rows",), (jax.sharding.AxisType.Auto,))

    def gradient(backend):
        @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
        def outputs(layer, xs):
            return jaxrnn.scan(layer, xs, backend=backend)[1]

        return jax.jit(jax.vmap(jax.grad(lambda layer: total(outputs(layer, xs)))))(layers)

    assert_close(gradient("auto"), gradient("reference"))
