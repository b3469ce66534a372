"""One problem: every entry is checked against jaxrnn's answer, and only then timed."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import contenders, machine, timing
from benchmarks.contenders import OURS, PEERS
from benchmarks.problems import Problem, Step

# On the norm of the difference, relative to the norm of the array. In half precision the peers sum a weight's
# gradient over time in that type and drift by tens of percent, so there the check catches gross errors only.
TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "bfloat16": 0.5, "float16": 0.1}


class Disagreement(Exception):
    """Two contenders do not compute the same thing."""


@dataclasses.dataclass(frozen=True)
class Time:
    """One entry's result. `first_call` includes compiling; `error` is the distance from jaxrnn's answer."""

    column: str
    variant: str
    seconds: float
    rounds: list[float]
    first_call: float
    error: float


@dataclasses.dataclass(frozen=True)
class Race:
    """`rivals` are the columns that the lead is over, and `peak` is the device's FLOP/s."""

    suite: str
    case: str
    mode: str
    dtype: str
    tokens: int
    flops: int
    peak: float
    rivals: tuple[str, ...]
    times: list[Time]

    def best(self, *columns: str) -> Time | None:
        return min((time for time in self.times if time.column in columns), key=lambda t: t.seconds, default=None)

    @property
    def seconds(self) -> float:
        return min(time.seconds for time in self.times if time.column == OURS)

    def lead_over(self, *columns: str) -> float | None:
        best = self.best(*columns)
        return None if best is None else best.seconds / self.seconds

    @property
    def lead(self) -> float | None:
        return self.lead_over(*self.rivals)

    def share_of_peak(self, seconds: float) -> float:
        return self.flops / seconds / self.peak


def distance(expected: Any, actual: Any) -> tuple[float, str]:
    """The largest relative difference between two trees of arrays, and where it is."""

    def relative(path: Any, a: Any, b: Any) -> tuple[float, str]:
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        # Not `np.linalg.norm`, which would leave the threads of a BLAS spinning.
        error = np.sqrt(np.square(a - b).sum() / max(np.square(a).sum(), 1e-300)) if a.shape == b.shape else np.inf
        return float(np.inf if np.isnan(error) else error), jax.tree_util.keystr(path)

    errors = jax.tree.map_with_path(relative, expected, actual)
    return max(jax.tree.leaves(errors, is_leaf=lambda node: isinstance(node, tuple)))


def run(suite: str, problem: Problem, others: Sequence[str], seconds: float, peak: float) -> Race:
    """Races jaxrnn against the contenders named in `others`, for about `seconds`."""
    with machine.precision(problem.dtype):
        entries = contenders.entries([OURS, *others], problem)
        expected, checks = None, []
        for entry in entries:
            start = time.perf_counter()
            result = entry.call()
            first_call = time.perf_counter() - start
            answer = entry.read(result)
            expected = answer if expected is None else expected
            error, place = distance(expected, answer)
            if error > TOLERANCE[problem.dtype]:
                raise Disagreement(f"{entry.column} ({entry.variant}) differs from {OURS} by {error:.1e} in {place}")
            checks.append((first_call, error))
            for _ in range(entry.warm_ups):
                entry.call()
        rounds = timing.rounds(entries, seconds)
    times = [
        Time(entry.column, entry.variant, statistics.median_low(turns), turns, *check)
        for entry, turns, check in zip(entries, rounds, checks, strict=True)
    ]
    # One step costs JAX's dispatch and little else, so it is held to the same equations under `jit`.
    rivals = ("lax",) if isinstance(problem, Step) else PEERS
    return Race(suite, problem.name, problem.mode, problem.dtype, problem.tokens, problem.flops, peak, rivals, times)
