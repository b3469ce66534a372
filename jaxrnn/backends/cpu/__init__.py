"""A kernel for CPUs, generated from a loop's equations with llvmlite and called through XLA's FFI.

loop --translate--> program --kernel--> LLVM IR --engine--> an FFI target --launch--> a JAX call
"""

from __future__ import annotations

import platform

from jax.extend.core import JaxprEqn

from jaxrnn.backends.cpu import engine, operations, target, translate
from jaxrnn.backends.cpu.launch import run
from jaxrnn.backends.cpu.program import Unsupported
from jaxrnn.plan import equations as eq
from jaxrnn.plan.dots import as_weight_dot
from jaxrnn.plan.loop import Loop

__all__ = ["is_foreign", "obstacle", "run"]

TESTED_PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64")}  # see tests/processors


def obstacle(loop: Loop, *, insist: bool = False) -> str | None:
    """Why the kernel cannot run `loop`, if it cannot. On an untested platform, a caller must `insist`."""
    if platform.system() == "Windows":
        return "the kernel's threads need a POSIX system"
    if not insist and (platform.system(), platform.machine()) not in TESTED_PLATFORMS:
        return f'the kernel has not been tested on {platform.system()} {platform.machine()}; backend="kernel" tries it'
    if rejection := engine.rejection(target.host()):
        return f"this version of XLA rejects the kernel ({rejection})"
    try:
        translate.translate(loop)
    except Unsupported as error:
        return f"the kernel {error}"
    return None


def is_foreign(loop: Loop, equation: JaxprEqn) -> bool:
    """Whether `equation` should leave the loop if it can, because the kernel lacks it."""
    if equation.primitive.name == "dot_general" and not as_weight_dot(loop, equation):
        return any(atom.aval.ndim > 1 for atom in equation.invars)
    body, results = eq.inline([equation], equation.outvars, eq.ALL_CALLS, None)
    try:
        for inner in body:
            operations.check(inner)
    except Unsupported:
        return True
    return any(atom.aval.dtype not in operations.TYPES for atom in (*equation.invars, *results))
