"""One problem: every entry is checked against jaxrnn's answer, and only then timed."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import contenders, machine, problems, timing
from benchmarks.contenders import OURS, PEERS
from benchmarks.entry import Entry
from benchmarks.problems import Problem, Step

# On the norm of the difference, relative to the norm of the array.
TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "tf32": 1e-2, "bfloat16": 0.1, "float16": 0.03}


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
    peak_bytes: int | None = None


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


def agreement(problem: Problem, column: str, variant: str, expected: Any, actual: Any) -> float:
    """The distance of a contender's answer from jaxrnn's. Raises if they cannot be the same function."""
    error, _ = judged = distance(expected, actual)
    if column in PEERS and problem.dtype in ("bfloat16", "float16") and np.isfinite(error):
        # The peers sum a weight's gradient over time in that type, and lose most of it on a long sequence.
        judged = distance(expected | {"weights": None}, actual | {"weights": None})
    if judged[0] > TOLERANCE[problems.precision(problem)]:
        raise Disagreement(f"{column} ({variant}) differs from {OURS} by {judged[0]:.1e} in {judged[1]}")
    return error


def first_answer(entry: Entry) -> tuple[Any, float, int | None]:
    """What `entry` computes, the time of its first call, and its peak memory. Leaves it ready to be timed."""
    start = time.perf_counter()
    result = entry.call()
    first_call = time.perf_counter() - start
    answer = entry.read(result)
    for _ in range(entry.warm_ups):
        entry.call()
    return answer, first_call, entry.peak_bytes()


def run(suite: str, problem: Problem, others: Sequence[str], seconds: float, peak: float) -> Race:
    """Races jaxrnn against the contenders named in `others`, for about `seconds`."""
    with machine.precision(problem.dtype, problem.tf32):
        entries = contenders.entries([OURS, *others], problem)
        expected, checks = None, []
        for entry in entries:
            answer, first_call, peak_bytes = first_answer(entry)
            expected = answer if expected is None else expected
            checks.append((first_call, agreement(problem, entry.column, entry.variant, expected, answer), peak_bytes))
        rounds = timing.rounds(entries, seconds)
    times = [
        Time(entry.column, entry.variant, statistics.median_low(turns), turns, *check)
        for entry, turns, check in zip(entries, rounds, checks, strict=True)
    ]
    # One step costs JAX's dispatch and little else, so it is held to the same equations under `jit`.
    rivals = ("lax",) if isinstance(problem, Step) else PEERS
    return Race(suite, problem.name, problem.mode, problem.dtype, problem.tokens, problem.flops, peak, rivals, times)
