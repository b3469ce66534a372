"""One contender on one problem, in a process of its own, so that a crash or a hang on the device costs only that."""

from __future__ import annotations

import multiprocessing
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import contenders, machine, race, timing
from benchmarks.problems import Recurrence

SKETCH_SIZE = 4093  # a prime, so that no row or column of an array falls into a few of the sums


class Way(NamedTuple):
    """An entry that has run once. `answer` holds a `sketch` of each array."""

    variant: str
    answer: Any
    first_call: float
    peak_bytes: int | None


class Fault(Exception):
    """The contender raised an error, or its process died."""


class Refusal(Fault):
    """The back end said that it cannot take the problem."""


class Worker:
    """It compiles at once and sends its ways. After that it is idle, but for a turn of each way on request."""

    def __init__(self, problem: Recurrence, column: str) -> None:
        self.problem, self.column = problem, column
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, problem, column), daemon=True)
        self._process.start()
        other_end.close()

    def ways(self, deadline: float) -> list[Way]:
        return self._receive(deadline)

    def turn(self, deadline: float) -> list[float]:
        return self._receive(deadline, ask=True)

    def stop(self) -> None:
        self._process.kill()
        self._process.join(5)
        self._pipe.close()

    def _receive(self, deadline: float, ask: bool = False) -> Any:
        """Raises `Fault`, or `TimeoutError` at the `deadline`, which is a reading of `time.perf_counter`."""
        try:
            if ask:
                self._pipe.send(None)
            is_ready = self._pipe.poll(max(0, deadline - time.perf_counter()))
            message = self._pipe.recv() if is_ready else TimeoutError()
        except (EOFError, OSError):
            self._process.join(5)
            raise Fault(f"its process ended with code {self._process.exitcode}") from None
        if isinstance(message, Exception):
            raise message
        return message


def _serve(pipe: Connection, problem: Recurrence, column: str) -> None:
    try:
        with machine.precision(problem.dtype, problem.tf32):
            # torch's layout is time-major, and a second layout would double the compiling.
            entries = [entry for entry in contenders.entries([column], problem) if entry.variant != "batch-major"]
            ways = [Way(entry.variant, *race.first_answer(entry)) for entry in entries]
            pipe.send([way._replace(answer=jax.tree.map(sketch, way.answer)) for way in ways])
            while pipe.recv() is None:
                pipe.send([timing.turn(entry.call) for entry in entries])
    except EOFError:  # the run is over
        pass
    except Exception as error:
        if isinstance(error, ValueError) and "cannot run this layer" in str(error):
            pipe.send(Refusal(str(error)))
        else:
            traceback.print_exc()
            pipe.send(Fault(f"{type(error).__name__}: {str(error)[:300]}"))


def sketch(array: Any) -> np.ndarray:
    """Sums of the elements with random signs. Every element counts, and distances change by a few percent."""
    signed = np.zeros(np.size(array) + -np.size(array) % SKETCH_SIZE)
    signed[: np.size(array)] = np.ravel(array)
    signed *= 2 * np.random.default_rng(0).integers(2, size=len(signed), dtype=np.int8) - 1
    return signed.reshape(-1, SKETCH_SIZE).sum(0)
