"""Timing that is fair on a small, noisy machine.

Entries take turns in rounds, so that a slow spell hits them all. Each turn waits for the threads of the one
before to stop spinning. An entry's time is the (lower) median over rounds of its median within a turn.
"""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Sequence

from benchmarks.contenders import OURS, PEERS
from benchmarks.entry import Entry

TURN_SECONDS = 0.025
# Every entry runs in the first round. The second goes to those within `FAR` of deciding the lead, and the
# rest to those within `CLOSE`, so a distant entry's time is a rough one.
FAR, CLOSE = 4.0, 1.3
MIN_ROUNDS, MAX_ROUNDS = 4, 25


def wait_until_quiet(window: float = 0.01, limit: float = 0.5) -> None:
    """Returns once this process has spent a whole window almost idle."""
    deadline = time.perf_counter() + limit
    while time.perf_counter() < deadline:
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < 0.1 * window:
            return


def turn(call: Callable[[], object], seconds: float = TURN_SECONDS) -> float:
    """The median time of calls made for `seconds`. The first finds cold caches, and counts only if it is alone."""
    wait_until_quiet()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def rounds(entries: Sequence[Entry], seconds: float) -> list[list[float]]:
    """Each entry's time in each round that it ran in. With `seconds` at 0 there is one round of one call."""
    if seconds == 0:
        return [[turn(entry.call, 0)] for entry in entries]
    times: list[list[float]] = [[] for _ in entries]
    deadline = time.perf_counter() + seconds
    gc.disable()
    try:
        for number in range(MAX_ROUNDS):
            if number >= MIN_ROUNDS and time.perf_counter() > deadline:
                break
            running = _within(FAR if number == 1 else CLOSE, entries, times) if number else list(range(len(entries)))
            shift = number % len(running)
            for index in running[shift:] + running[:shift]:
                times[index].append(turn(entries[index].call))
    finally:
        gc.enable()
    return times


def _within(factor: float, entries: Sequence[Entry], times: list[list[float]]) -> list[int]:
    """Goes by each entry's best turn, so that one unlucky turn puts nobody out."""
    best = [min(turns) for turns in times]

    def fastest(columns: Sequence[str]) -> float:
        return min(seconds for entry, seconds in zip(entries, best, strict=True) if entry.column in columns)

    return [
        index
        for index, entry in enumerate(entries)
        if best[index] <= factor * fastest(PEERS if entry.column in PEERS else [OURS])
    ]
