"""A kernel for Hopper GPUs, generated from a loop's equations with Pallas' Mosaic GPU.

loop --translate--> program --placement--> blocks and their memory --kernel--> one launch

Only the recurrence is in the kernel. XLA does the rest before and after it, on all steps at once.
"""

from __future__ import annotations

import functools

import jax

from jaxrnn.backends import scan
from jaxrnn.backends.gpu import placement, translate
from jaxrnn.backends.gpu.program import Unsupported
from jaxrnn.plan import direct
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, Results
from jaxrnn.plan.stages import Runner

__all__ = ["Unsupported", "obstacle", "run"]

OLDEST_JAX = (0, 11, 2)
HOPPER = "9.0"
MOST_COPIES = 2**16 - 1  # CUDA's limit for each axis of a grid but one


def run(loop: Loop, operands: Operands, copies: int = 1) -> Results:
    """The results of `loop`, of which `vmap` runs so many `copies`. Raises `Unsupported`."""
    if copies > MOST_COPIES:
        raise Unsupported(f"takes up to {MOST_COPIES} sets of weights under vmap, and this has {copies}")
    return _around(_launch, loop, operands)


def obstacle(loop: Loop) -> str | None:
    """Why `run` would raise, if it would."""

    def check(loop: Loop, operands: Operands) -> Results:
        _planned(loop)
        return direct.run(loop, operands, guard=False)

    def on_zeros() -> Results:
        axes = (), (loop.batch,), (loop.batch,), (loop.batch, loop.steps)
        zeros = [tuple(eq.zeros(var, *sizes) for var in group) for group, sizes in zip(loop.reads, axes, strict=False)]
        return _around(check, loop, Operands(*zeros))

    try:
        jax.eval_shape(on_zeros)
    except Unsupported as error:
        return str(error)
    return None


def _around(run: Runner, loop: Loop, operands: Operands) -> Results:
    """All that can leave the loop does, except elementwise work for the state, whose results take memory to pass."""

    @functools.cache
    def staying(loop: Loop) -> set[int]:
        return {id(e) for e in eq.needed(loop.equations, loop.writes.state) if translate.is_tile_by_tile(e)}

    return scan.around(run, loop, operands, leaves=lambda loop, equation: id(equation) not in staying(loop))


def _launch(loop: Loop, operands: Operands) -> Results:
    placed = _planned(loop)
    from jaxrnn.backends.gpu import launch  # Pallas is slow to import

    return launch.run(placed, operands)


def _planned(loop: Loop) -> placement.Placement:
    if jax.__version_info__ < OLDEST_JAX:
        raise Unsupported(f"needs jax {'.'.join(map(str, OLDEST_JAX))} or newer, and this is {jax.__version__}")
    # Mosaic GPU builds for the default device, or for Hopper if that is no GPU.
    if (capability := getattr(jax.devices()[0], "compute_capability", HOPPER)) != HOPPER:
        raise Unsupported(f"is for compute capability {HOPPER} (H100, H200), and this device has {capability}")
    return placement.place(translate.translate(loop))
