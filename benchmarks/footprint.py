"""Compile time and peak memory, each measured in a fresh process so that no cache or earlier peak hides them."""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import gc
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks import contenders, machine, suites, timing
from benchmarks.contenders import OURS
from benchmarks.entry import Entry
from benchmarks.problems import Problem, Recurrence, Training

SUITES = {
    "memory": "peak memory of a gradient, with and without checkpoint=True, and of encode over a million steps",
    "compile": "time to the first result, and how it, time and memory grow with length, batch and depth",
}


class Probe(NamedTuple):
    """A problem for each of `columns`. `after` is solved first in the same process, to show what is reused."""

    problem: Problem
    columns: tuple[str, ...] = (OURS,)
    note: str = ""
    after: Problem | None = None

    @property
    def name(self) -> str:
        return self.problem.name + (f" ({self.note})" if self.note else "")


@dataclasses.dataclass(frozen=True)
class Footprint:
    """`first_call` includes compiling. `peak_bytes` is on top of the arguments, and None where it cannot be read."""

    suite: str
    case: str
    mode: str
    column: str
    first_call: float
    seconds: float
    peak_bytes: int | None


def probes(suite: str, dtype: str) -> Iterator[Probe]:
    if suite == "memory":
        for cell in "gru", "lstm":
            yield Probe(Recurrence(cell, 32, 1000, 128, 128, dtype=dtype), (OURS, "checkpoint", "torch"))
        encode = Recurrence("lstm", 1, 1_000_000, 64, 8, "encode", dtype)
        yield Probe(encode, note=f"{encode.tokens * encode.inputs * jnp.dtype(dtype).itemsize / 1e6:.0f} MB in")
        return
    gradient = Recurrence("lstm", 32, 128, 128, 128, dtype=dtype)
    yield Probe(gradient, (OURS, "flax"))
    yield Probe(dataclasses.replace(gradient, steps=129), note="after t128", after=gradient)
    yield Probe(suites.tagger((tuple(range(17, 49)),), 4, dtype), (OURS, "flax"))

    def network(batch: int = 8, steps: int = 100, depth: int = 1) -> Training:
        return suites.language_model(batch, steps, embedding=128, width=128, depth=depth, dtype=dtype)

    yield Probe(network(), note="base")
    yield Probe(network(steps=1000), note="10x length")
    yield Probe(network(batch=80), note="10x batch")
    yield Probe(network(depth=10), note="10x depth")


def run(suite: str, probe: Probe, column: str) -> Footprint:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        measured = pool.submit(_measure, probe, column).result()
    return Footprint(suite, probe.name, probe.problem.mode, column, *measured)


def _measure(probe: Probe, column: str) -> tuple[float, float, int | None]:
    with machine.precision(probe.problem.dtype):
        if probe.after is not None:
            _first_entry(column, probe.after).call()
        if column == "torch" and isinstance(probe.problem, Recurrence):
            # torch loads code and starts threads in its first call, which is no part of a gradient's memory.
            _first_entry(column, dataclasses.replace(probe.problem, steps=2)).call()
        entry = _first_entry(column, probe.problem)
        compiling = _duration(entry.prepare)
        growth = watch_memory() if jax.default_backend() == "cpu" else entry.peak_bytes
        running = _duration(entry.call)
        peak_bytes = growth()
        return compiling + running, statistics.median(timing.turn(entry.call) for _ in range(3)), peak_bytes


def _first_entry(column: str, problem: Problem) -> Entry:
    return contenders.entries([column], problem)[0]


def _duration(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def watch_memory() -> Callable[[], int | None]:
    """Returns a function that says how far resident memory has risen, at its highest, since this call.

    That counts every page that is touched, whoever allocates it. Only Linux can reset the peak.
    """
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be used again without being counted
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return lambda: None
    before = _status("VmRSS")
    return lambda: _status("VmHWM") - before


def _status(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields[field].split()[0])
