"""A kernel for CPUs, generated from a loop's equations with llvmlite and called through XLA's FFI.

loop --translate--> program --kernel--> LLVM IR --engine--> an FFI target --launch--> a JAX call
"""

from __future__ import annotations

from jax.extend.core import JaxprEqn

from jaxrnn.backends.cpu import operations, translate
from jaxrnn.backends.cpu.launch import run
from jaxrnn.backends.cpu.program import Unsupported
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop

__all__ = ["is_foreign", "obstacle", "run"]


def obstacle(loop: Loop) -> str | None:
    """Why the kernel cannot run `loop`, if it cannot."""
    try:
        translate.translate(loop)
    except Unsupported as error:
        return f"the kernel {error}"
    return None


def is_foreign(loop: Loop, equation: JaxprEqn) -> bool:
    """Whether `equation` should leave the loop if it can, because the kernel lacks it."""
    if equation.primitive.name == "dot_general" and not translate.as_weight_dot(loop, equation):
        return any(atom.aval.ndim > 1 for atom in equation.invars)
    body, results = eq.inline([equation], equation.outvars, eq.ALL_CALLS, None)
    try:
        for inner in body:
            operations.check(inner)
        for atom in *equation.invars, *results:
            operations.check_carried(atom)
    except Unsupported:
        return True
    return False
