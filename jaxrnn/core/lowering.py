"""Choosing a loop's back end, at the moment when the platform and the mesh are known."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jaxrnn.backends import cpu, gpu, portable, scan
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Levels, Loop, Operands, Results, under

NO_KERNEL = "there is a kernel only for CPUs and NVIDIA GPUs"


def refusal(reason: str, backend: str = "kernel") -> ValueError:
    return ValueError(f'backend="{backend}" cannot run this layer, because {reason}. backend="auto" runs any layer.')


def plain(*arrays: jax.Array, loop: Loop, levels: Levels, guard: bool = False) -> tuple[jax.Array, ...]:
    """What the primitive means."""
    return on_flat_arrays(functools.partial(scan.run, loop, guard=guard), loop, levels)(*arrays)


def on_flat_arrays(run: Callable[[Operands], Results], loop: Loop, levels: Levels) -> Callable[..., Any]:
    return under(levels, lambda *arrays: run(loop.operands(arrays)).flat())


def lowered(run: Callable[..., Any], loop: Loop, context: Any, values: Any) -> Any:
    """A program may be lowered outside the `jax.enable_x64` block in which a part of it was traced."""
    types = {var.aval.dtype for var in (*loop.reads.flat(), *eq.written_by(loop.without_calls().equations))}
    is_wide = any(jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True) != dtype for dtype in types)
    with jax.enable_x64(jax.enable_x64.value or is_wide):
        return mlir.lower_fun(run)(context, *values)


def portably(context: Any, *values: Any, loop: Loop, backend: str, levels: Levels) -> Any:
    if backend == "kernel":
        raise refusal(NO_KERNEL)
    run = on_flat_arrays(functools.partial(portable.run, loop, backend, copies=_copies(levels)), loop, levels)
    return lowered(run, loop, context, values)


def for_cpu(context: Any, *values: Any, loop: Loop, backend: str, levels: Levels) -> Any:
    if backend == "parallel":
        return portably(context, *values, loop=loop, backend=backend, levels=levels)
    run: Callable[..., Any] = functools.partial(plain, loop=loop, levels=levels)
    if backend != "scan" and _copies(levels) != 0:
        reason = _context_obstacle(context, "cpu") or cpu.obstacle(loop, insist=backend == "kernel")
        if reason is None:
            run = functools.partial(cpu.run, loop, levels)
        elif backend == "kernel":
            raise refusal(reason)
    return lowered(run, loop, context, values)


def for_cuda(context: Any, *values: Any, loop: Loop, backend: str, levels: Levels) -> Any:
    """The kernel has not run on a device, so it is taken only when asked for."""
    if backend != "kernel" or _copies(levels) == 0:
        return portably(context, *values, loop=loop, backend=backend.replace("kernel", "scan"), levels=levels)
    if reason := _context_obstacle(context, "cuda"):
        raise refusal(reason)
    run = on_flat_arrays(functools.partial(gpu.run, loop, copies=_copies(levels)), loop, levels)
    try:
        return lowered(run, loop, context, values)
    except gpu.Unsupported as error:
        raise refusal(str(error)) from None


def _copies(levels: Levels) -> int:
    return math.prod(size for size, _ in levels)


def _context_obstacle(context: Any, platform: str) -> str | None:
    module = context.module_context
    if module.lowering_parameters.for_export:
        return "an exported program cannot call machine code that lives in this process"
    if tuple(module.platforms) != (platform,):
        return "it is part of a program for another platform, whose runtime does not know the kernel"
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):
        is_split = any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        is_split = getattr(axes, "num_devices", 1) > 1
    return "XLA would gather a sharded batch for it; use explicit mesh axes or shard_map" if is_split else None
