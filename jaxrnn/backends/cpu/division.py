"""The cost model that divides a call among threads and into blocks that fit the cache."""

from __future__ import annotations

from typing import NamedTuple

from jaxrnn.backends.cpu import matmul
from jaxrnn.backends.cpu.maths import COSTLY
from jaxrnn.backends.cpu.program import Matmul, Pass, Place, Program, nodes
from jaxrnn.backends.cpu.target import LINE

# Costs are in cycles of a core with two vector multiply-add units.
WAKING = 60_000  # starting another thread and waiting for it
HANDOVER = 2500  # offering a matmul to a team and collecting it
TEAM_TRAFFIC = 0.1  # of a shared matmul, for passing its factors and results from core to core
LINE_TRANSFER = 12  # a cache line that the loop writes and another core then reads
ROUND_LATENCY = 60  # a pass that waits on the one before it
CACHE_BYTES = 2**19  # of a core's own, at the low end of today's processors
NEAR_BYTES_A_CYCLE, FAR_BYTES_A_CYCLE = 32, 12
LARGEST_BLOCK = 48  # rows; from about here, fetching the weights is hidden by the arithmetic
SMALLEST_CHUNK, LARGEST_CHUNK = 96, 256  # slots


class Division(NamedTuple):
    """A task is one of `parts` of one group's batch, and runs `blocks` of `rows` rows one after another."""

    parts: int
    blocks: int
    rows: int
    capacity: int  # slots of a chunk
    workers: int  # threads
    team: int  # threads for each task
    relays: bool = False  # whether a team of two works as a relay


def divide(program: Program, lanes: int, groups: int, batch: int, steps: int, cores: int) -> Division:
    costs = _Costs(program, lanes)

    def cycles(option: tuple[int, int, bool]) -> float:
        parts, team, relays = option
        workers = min(cores, groups * parts * team)
        blocks, rows = _blocks(batch, parts)
        waves = -(-groups * parts * team // workers)
        task = blocks * steps * costs.round(rows, team, relays) + costs.task
        return waves * task + costs.task * parts + WAKING * (workers > 1)

    options = [
        (parts, team, relays)
        for parts in range(1, min(batch, cores) + 1)
        for team in range(1, max(1, cores // (groups * parts)) + 1)
        for relays in {False, team == 2}
    ]
    parts, team, relays = min(options, key=cycles)
    blocks, rows = _blocks(batch, parts)
    slot_bytes = max(1, program.scratch_width(Place.CHUNK) * program.itemsize)
    # Either a chunk fits the cache beside the weights, or it is long enough to make fetching them rare.
    spare = CACHE_BYTES // 2 - (costs.batched + sum(costs.recurrent)) * costs.vector_bytes
    slots = min(max(spare // slot_bytes, SMALLEST_CHUNK), LARGEST_CHUNK) if spare > -CACHE_BYTES else LARGEST_CHUNK
    capacity = rows * min(steps, max(1, (LARGEST_CHUNK if relays else slots) // rows))
    return Division(parts, blocks, rows, capacity, min(cores, groups * parts * team), team, relays)


def _blocks(batch: int, parts: int) -> tuple[int, int]:
    share = -(-batch // parts)
    blocks = -(-share // LARGEST_BLOCK)
    return blocks, -(-share // blocks)


class _Costs:
    def __init__(self, program: Program, lanes: int) -> None:
        def vectors(width: int) -> int:
            return -(-width // lanes)

        def multiply_adds(stage: tuple[Pass | Matmul, ...]) -> list[int]:
            return [item.depth * vectors(item.result.width) for item in stage if isinstance(item, Matmul)]

        passes = [item for item in (*program.before, *program.during, *program.after) if isinstance(item, Pass)]
        totals = sum((total.left.width if total.left else 1) * vectors(total.right.width) for total in program.totals)
        self.vector_bytes = lanes * program.itemsize
        self.recurrent = multiply_adds(program.during)
        self.batched = sum(multiply_adds(program.before + program.after)) + totals
        self.before = sum(multiply_adds(program.before))
        self.lines = program.scratch_width(Place.CHUNK) * program.itemsize // LINE
        self.latency = ROUND_LATENCY * len(program.during)
        self.task = 4 * totals  # clearing its own sums, and adding them to the others'
        self.elementwise = sum(
            item.outer * vectors(item.inner) * (10 if node.name in COSTLY else 0.5)
            for item in passes
            for node in nodes(store.node for store in item.stores)
        )

    def round(self, rows: int, team: int, relays: bool) -> float:
        """One step of `rows` rows."""
        is_near = sum(self.recurrent) * self.vector_bytes <= CACHE_BYTES * (1 if relays else team)
        fetch = self.vector_bytes / (NEAR_BYTES_A_CYCLE if is_near else FAR_BYTES_A_CYCLE)
        spread = 1 / team + TEAM_TRAFFIC * (team > 1)
        total = self.latency + rows * self.elementwise
        for size in self.recurrent:
            alone = size * max(rows / 2, fetch)
            total += (
                spread * alone + HANDOVER if team > 1 and not relays and rows * size >= matmul.SHARED_FROM else alone
            )
        before, later = rows * self.before / 2, rows * (self.batched - self.before) / 2
        total += rows * self.lines * LINE_TRANSFER * (team > 1 and later > 0)
        return spread * later + (max(total, before) + TEAM_TRAFFIC * before if relays else total + spread * before)
