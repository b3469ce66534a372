"""Running the GPU kernel: on a Hopper device if there is one, and else in Pallas' interpreter."""

import contextlib
import functools
import io
import os
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxrnn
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

    # Each part of the kernel blocks one of XLA's threads while it waits for the others.
    assert int(os.environ.get("PJRT_NPROC", os.cpu_count())) >= 16, "set PJRT_NPROC=16, as `make test-gpu` does"
    traced = eq.trace(function, *arguments)
    equations = [e.replace(primitive=_STAND_IN) if e.primitive is primitive.loop_p else e for e in traced.equations]
    assert any(equation.primitive is _STAND_IN for equation in equations)
    atoms, structure = jax.tree.flatten(traced.results)

    def replaced(*leaves):
        known = traced.constants | dict(zip(jax.tree.leaves(traced.arguments), leaves, strict=True))
        return structure.unflatten(eq.evaluate(equations, known, atoms))

    interpreter = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True))
    wgmma = plgpu.wgmma

    def reading_wgmma(total, left, right):
        """The race detector overlooks what a wgmma reads, but not what these do."""
        left[...], right[...]
        plgpu.commit_smem()  # which orders them, as waiting orders a wgmma, before a later copy
        wgmma(total, left, right)

    with (
        interpreter,
        mock.patch.object(plgpu, "wgmma", reading_wgmma),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        results = jax.block_until_ready(jax.jit(replaced)(*jax.tree.leaves(arguments)))
    # Older versions of the interpreter print this, and newer ones raise it.
    assert "RACE DETECTED" not in printed.getvalue(), printed.getvalue()[:2000]
    return results


def every_function():
    """A cell that applies each elementwise function to its own part of the state, and two rows of such a state."""
    unary = ["abs", "square", "sqrt", "rsqrt", "exp", "exp2", "log", "tanh", "logistic", "sin", "cos", "erf", "neg"]
    unary += ["sign", "log1p", "expm1", "is_finite"]
    binary = ["add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"]
    logical = ["bitwise_and", "bitwise_or", "bitwise_xor"]
    functions = {
        **{name: lambda x, _, name=name: getattr(lax, name)(x) for name in unary},
        **{name: getattr(lax, name) for name in binary},
        **{name: lambda x, y, name=name: getattr(lax, name)(x > 0, ~(y > 0)) for name in logical},
        **{f"power {n}": lambda x, _, n=n: lax.integer_pow(x, n) for n in (-2, 0, 3)},
        "clamp": lambda x, y: lax.clamp(np.float32(-1), x, y),
        "where": lambda x, y: jnp.where(x > 1, y, x),
        "to flag": lambda x, _: x.astype(bool),
        "to float16": lambda x, _: x.astype(np.float16),
        "slope": lambda x, y: jax.jvp(lambda x: jnp.tanh(jnp.clip(x, -1, 1)) * x, (x,), (y,))[1],
    }
    newer = {"fma": lambda x, y: lax.fma(jnp.tanh(x), y, 3 * y), "log2": lambda x, _: lax.log2(x)}
    functions |= {name: function for name, function in newer.items() if hasattr(lax, name)}
    sizes = np.float32([0, 1e-15, 1e-9, 1e-4, 0.24, 0.26, 0.49, 0.51, 1, 1.5, 3, 20, 80, 200, 1e30, np.inf, np.nan])
    x = np.r_[sizes, -sizes]
    state = dict.fromkeys(functions, (np.stack([x, x]), np.stack([x, np.roll(x, 5)])))

    def step(_, state, x):
        return {name: (functions[name](x, y).astype(np.float32), y) for name, (x, y) in state.items()}, ()

    return jaxrnn.as_cell(step, (), lambda _: dict.fromkeys(functions, (x, x)), input_rank=0), state
