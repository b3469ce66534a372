"""The goal on a GPU, and the evidence for what "auto" should take there.

Compiling takes far longer than timing, so the contenders of a few cases compile side by side. When all have
answered or been stopped, they take turns on the otherwise idle device.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks import problems, race
from benchmarks.contenders import OURS
from benchmarks.problems import Recurrence
from benchmarks.worker import Fault, Refusal, Way, Worker

ABOUT = (
    'gradients on a GPU in three precisions: "auto", "auto" in a CUDA graph and "kernel", against cuDNN and lax.scan'
)
COLUMNS = (OURS, "graphs", "kernel")
PEERS = ("torch", "lax", "flax")
GOALS = {"cuDNN": 2.0, "lax.scan": 5.0}  # for built-in cells, and for a user's
# Seconds: for a contender's first answer, for a turn, and what the time limit keeps back for the turns.
TO_ANSWER, TO_TAKE_A_TURN, FOR_TURNS = 100.0, 20.0, 8.0


@dataclasses.dataclass(frozen=True)
class Result:
    """One way of one contender. `lead` is the time of the `rival`'s fastest way over this one's."""

    case: str
    precision: str
    column: str
    variant: str
    seconds: float
    rounds: list[float]
    tokens_per_second: float
    flops_per_second: float
    peak_bytes: int | None
    compile_seconds: float
    error: float
    rival: str
    lead: float | None = None


@dataclasses.dataclass
class Outcome:
    """Each contender of each case has results, or a line in one of the other lists."""

    results: list[Result] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)
    not_run: list[str] = dataclasses.field(default_factory=list)


class Verdict(NamedTuple):
    column: str
    rival: str
    precision: str
    cases: int
    lead: float
    worst_lead: float
    goal: float
    cases_at_goal: int


def verdicts(results: Sequence[Result]) -> list[Verdict]:
    groups = collections.defaultdict(list)
    for result in results:
        if result.column in COLUMNS and result.lead is not None:
            groups[result.rival, result.precision, result.column].append(result.lead)
    rows = []
    for (rival, precision, column), leads in sorted(groups.items()):
        goal, mean = GOALS[rival], statistics.geometric_mean(leads)
        rows.append(
            Verdict(column, rival, precision, len(leads), mean, min(leads), goal, sum(x >= goal for x in leads))
        )
    return rows


def run(
    outcome: Outcome, cases: Sequence[Recurrence], peers: Sequence[str], jobs: int, rounds: int, deadline: float
) -> Iterator[None]:
    """Adds to `outcome`, and yields whenever it is worth saving. No contender outlives the `deadline`."""
    columns = [*COLUMNS, *peers]
    size, silent = max(1, jobs // len(columns)), set[str]()
    for first in range(0, len(cases), size):
        wave = _Wave(outcome, deadline)
        pairs = [(case, column) for case in cases[first : first + size] for column in columns]
        with contextlib.ExitStack() as stack:
            for start in range(0, len(pairs), jobs):
                wave.prepare(pairs[start : start + jobs], silent, stack)
            wave.check()
            wave.time(rounds)
        outcome.results += wave.results()
        # A contender that has only ever hung would use up the time of all the cases to come.
        silent |= wave.hung - {result.column for result in outcome.results}
        if wave.has_started or first + size >= len(cases):
            yield


class _Wave:
    """The workers of a few cases. One that fails in any way is stopped, and leaves a line in the outcome."""

    def __init__(self, outcome: Outcome, deadline: float) -> None:
        self.outcome, self.deadline, self.has_started = outcome, deadline, False
        self.hung: set[str] = set()
        self.ways: dict[Worker, list[Way]] = {}
        self.errors: dict[Worker, list[float]] = {}
        self.turns: dict[Worker, list[list[float]]] = collections.defaultdict(list)

    def prepare(self, pairs: Sequence[tuple[Recurrence, str]], silent: set[str], stack: contextlib.ExitStack) -> None:
        workers, last_moment = [], self.deadline - FOR_TURNS
        for case, column in pairs:
            if column in silent or time.perf_counter() > last_moment:
                self.outcome.not_run.append(
                    f"{case.name}, {column}: {'it hung before' * (column in silent) or 'no time'}"
                )
            else:
                workers.append(Worker(case, column))
                stack.callback(workers[-1].stop)
                self.has_started = True
        patience = time.perf_counter() + TO_ANSWER
        for worker in workers:
            with self._watching(worker, is_late=patience <= last_moment):
                self.ways[worker] = worker.ways(min(patience, last_moment))

    def check(self) -> None:
        expected = {worker.problem: ways[0].answer for worker, ways in self.ways.items() if worker.column == OURS}
        for worker, ways in list(self.ways.items()):
            case = worker.problem
            if case not in expected:
                self._drop(worker, self.outcome.not_run, f"there is no answer of {OURS} to compare with")
                continue
            with self._watching(worker):
                self.errors[worker] = [
                    race.agreement(case, worker.column, w.variant, expected[case], w.answer) for w in ways
                ]

    def time(self, rounds: int) -> None:
        for _ in range(rounds):
            began = time.perf_counter()
            for worker in list(self.ways):
                patience = time.perf_counter() + TO_TAKE_A_TURN
                with self._watching(worker, is_late=patience <= self.deadline):
                    self.turns[worker].append(worker.turn(min(patience, self.deadline)))
            if time.perf_counter() + 2 * (time.perf_counter() - began) > self.deadline:  # the next might be cut off
                break

    def results(self) -> list[Result]:
        results = []
        for worker, ways in self.ways.items():
            case = worker.problem
            for way, error, turns in zip(ways, self.errors[worker], zip(*self.turns[worker], strict=True), strict=True):
                seconds = statistics.median_low(turns)
                names = case.name, problems.precision(case), worker.column, way.variant
                rates = case.tokens / seconds, case.flops / seconds
                costs = way.peak_bytes, max(way.first_call - seconds, 0)
                rival = "lax.scan" if case.author else "cuDNN"
                results.append(Result(*names, seconds, [*turns], *rates, *costs, error, rival))
        return [dataclasses.replace(result, lead=_lead(result, results)) for result in results]

    @contextlib.contextmanager
    def _watching(self, worker: Worker, is_late: bool = False) -> Iterator[None]:
        """A timeout is the contender's fault if it `is_late`, and otherwise that of the time limit."""
        try:
            yield
        except Refusal as error:
            self._drop(worker, self.outcome.refusals, str(error))
        except (Fault, race.Disagreement) as error:
            self._drop(worker, self.outcome.failures, str(error))
        except TimeoutError:
            if is_late:
                self.hung.add(worker.column)
                self._drop(worker, self.outcome.failures, "it gave no answer, and was stopped")
            else:
                self._drop(worker, self.outcome.not_run, "no time")

    def _drop(self, worker: Worker, lines: list[str], reason: str) -> None:
        worker.stop()
        self.ways.pop(worker, None)
        lines.append(f"{worker.problem.name}, {worker.column}: {reason}")


def _lead(result: Result, results: Sequence[Result]) -> float | None:
    """There is none over cuDNN unless torch has been seen to use it."""

    def is_rival(other: Result) -> bool:
        return other.variant.startswith("cuDNN") if result.rival == "cuDNN" else other.column == "lax"

    rivals = [other.seconds for other in results if other.case == result.case and is_rival(other)]
    return min(rivals) / result.seconds if rivals else None
