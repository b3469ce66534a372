"""Saying which back end each layer of a model gets, and why."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxrnn.backends import cpu, gpu, parallel, portable, scan
from jaxrnn.cell import Cell, PyTree
from jaxrnn.core import arguments, lowering, primitive, running, tracing
from jaxrnn.core.course import Course
from jaxrnn.plan import derivative, direct, stages
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, Results


class Entry(NamedTuple):
    """One layer. A back end is one that `scan` takes, or "xla" for a layer that needs no loop."""

    path: str
    layer: str
    backend: str
    gradient_backend: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Report:
    """What `explain` returns: an entry for each layer, in the order in which they run."""

    entries: tuple[Entry, ...]

    def __repr__(self) -> str:
        rows = [("path", "layer", "values", "gradient", "why"), *self.entries]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(layer: Cell, xs: PyTree, **options: Any) -> Report:
    """Which back end `scan(layer, xs, **options)` gives each layer on the default device, and why. Runs nothing.

    >>> report = jaxrnn.explain(jaxrnn.GRU.init(jax.random.key(0), 3, 8), jnp.ones((2, 5, 3)), backend="scan")
    >>> print(report)
    path   layer  values  gradient  why
    layer  GRU    scan    scan      it was asked for
    """
    given, fixed = running.sort_options("explain", xs, options)
    given = arguments.check_values(layer, given, True, fixed.time_major)
    entries: dict[str, Entry] = {}

    def leaf(path: str, cell: Cell, state: PyTree, xs: PyTree, course: Course, last: bool) -> tuple[PyTree, PyTree]:
        def record(loop: Loop, operands: Operands) -> Results:
            if not path.endswith(")"):  # a merge or a skip is no layer of the user's
                entries[path] = Entry(path, type(cell).__name__, *_choice(loop, operands, fixed.backend))
            return direct.run(loop, operands, guard=False)

        return tracing.run_cell(cell, state, xs, course, record, last)

    running.check_layer(layer, "layer")
    jax.eval_shape(functools.partial(running.run, options=fixed, leaf=leaf), layer, given)
    return Report(tuple(entries.values()))


def _choice(loop: Loop, operands: Operands, backend: str) -> tuple[str, str, str]:
    if not loop.reads.state:
        return "xla", "xla", "it has no state, so all steps run at once"
    if reason := "it was asked for" if backend == "reference" else stages.obstacle(loop):
        return "reference", "reference", reason
    if backend == "parallel" and (reason := parallel.obstacle(loop)):
        raise lowering.refusal(reason, backend)
    if backend in ("scan", "parallel"):
        return backend, backend, "it was asked for"
    ((loop, operands),) = _bound_loops(loop, operands)
    obstacle: Callable[[Loop], str | None] = functools.partial(cpu.obstacle, insist=backend == "kernel")
    if backend == "kernel" and jax.default_backend() == "gpu":
        obstacle = gpu.obstacle
    elif jax.default_backend() != "cpu":
        chosen, reason = ("scan", lowering.NO_KERNEL) if backend == "kernel" else portable.choose(loop, backend)
        return chosen, chosen, reason
    if reason := obstacle(loop):
        return "scan", "scan", reason
    if reason := _gradient_obstacle(loop, operands, obstacle):
        return "kernel", "scan", f"in the gradient, {reason}"
    return "kernel", "kernel", "the kernel has every operation in its loop"


def _gradient_obstacle(loop: Loop, operands: Operands, obstacle: Callable[[Loop], str | None]) -> str | None:
    try:
        plan = derivative.differentiate(loop, loop.operands(map(eq.is_inexact, operands.flat())))
    except derivative.NoDerivative as error:
        return str(error)
    loops = _bound_loops(plan.forward, operands)

    def backward(loop: Loop, operands: Operands) -> Results:
        loops.extend(_bound_loops(loop, operands))
        return scan.run(loop, operands)

    results = scan.run(plan.forward, operands)
    returned = results._replace(outputs=results.outputs[: len(loop.writes.outputs)])
    plan.pull_back(operands, results.outputs, Results(*(tuple(filter(eq.is_inexact, g)) for g in returned)), backward)
    return next(filter(None, (obstacle(loop) for loop, _ in loops)), None)


def _bound_loops(loop: Loop, operands: Operands) -> list[tuple[Loop, Operands]]:
    """What is left of `loop` for a back end."""
    loops = []

    def record(loop: Loop, operands: Operands) -> Results:
        loops.append((loop, operands))
        return scan.run(loop, operands)

    primitive.staged(loop, operands, record)
    return loops
