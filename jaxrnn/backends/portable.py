"""The plan on an accelerator, with nothing but XLA's own operations."""

from __future__ import annotations

from jaxrnn.backends import scan, unrolled
from jaxrnn.plan.loop import Loop, Operands, Results


def choose(loop: Loop, backend: str) -> tuple[str, str]:
    """The back end that `run` takes for `backend`, which is "auto" or "scan", and why."""
    return "scan", "it was asked for" if backend == "scan" else "no kernel has been tested on this device"


def run(loop: Loop, backend: str, operands: Operands) -> Results:
    return scan.around(unrolled.run, loop, operands)
