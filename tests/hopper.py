"""Running the GPU kernel: on a Hopper device if there is one, and else in Pallas' interpreter."""

import contextlib
import functools
import io
import types

import jax
import pytest

from jaxrnn.backends import gpu
from jaxrnn.core import lowering, primitive
from jaxrnn.plan import equations as eq

IS_PRESENT = getattr(jax.devices()[0], "compute_capability", None) == gpu.HOPPER
needs_new_jax = pytest.mark.skipif(jax.__version_info__ < gpu.OLDEST_JAX, reason="the GPU kernel needs a newer JAX")


def _launch(*arrays, loop, backend, levels):
    return lowering.on_flat_arrays(functools.partial(gpu.run, loop), loop, levels)(*arrays)


# The interpreter has effects, which a primitive cannot take on when it is lowered, so the kernel replaces it earlier.
_STAND_IN = types.SimpleNamespace(bind=_launch, get_bind_params=dict, multiple_results=True)


def run(function, *arguments):
    """`function(*arguments)`, whose loops ask for backend="kernel". A data race in the interpreter fails."""
    if IS_PRESENT:
        return jax.jit(function)(*arguments)
    from jax.experimental.pallas import mosaic_gpu as plgpu

    traced = eq.trace(function, *arguments)
    equations = [e.replace(primitive=_STAND_IN) if e.primitive is primitive.loop_p else e for e in traced.equations]
    assert any(equation.primitive is _STAND_IN for equation in equations)
    atoms, structure = jax.tree.flatten(traced.results)

    def replaced(*leaves):
        known = traced.constants | dict(zip(jax.tree.leaves(traced.arguments), leaves, strict=True))
        return structure.unflatten(eq.evaluate(equations, known, atoms))

    interpreter = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    with interpreter, contextlib.redirect_stdout(io.StringIO()) as printed:
        results = jax.block_until_ready(jax.jit(replaced)(*jax.tree.leaves(arguments)))
    assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()[:2000]
    return results
