"""Which steps a block of rows runs, and in what order. Masked steps are never run at all.

A block's rows come sorted by their number of live steps, most first. Round j runs each row's j-th live
step, so the rows of a round are always the first few. Rounds are taken in chunks: a chunk's steps get
consecutive slots, so that what does not depend on the state can run on all of them at once.
"""

from __future__ import annotations

from ctypes import c_int64, c_void_p

from llvmlite import ir

from jaxrnn.backends.cpu.builder import ADDRESS, BYTE, INT, INT32, Code, Record, Value, define, structure
from jaxrnn.backends.cpu.threads import Sizes

Schedule = structure(
    "Schedule",
    sizes=c_void_p,
    live=c_void_p,  # bytes [batch, time]
    order=c_void_p,  # int32 [rows]: each row's place in the batch
    counts=c_void_p,  # int32 [rows]: its live steps, or -1 past the block's last row
    cursors=c_void_p,  # [rows]: the time that each row has come to
    positions=c_void_p,  # [capacity]: each slot's place in an array with batch and time axes
    owners=c_void_p,  # [capacity]: each slot's place in the batch
    widths=c_void_p,  # [capacity]: the rows of each round of the chunk
    rows=c_int64,
    active=c_int64,  # rows that have steps left
    round=c_int64,
    slots=c_int64,  # in this chunk
)


def table_size(rows: int, capacity: int) -> int:
    """The 64-bit integers of scratch that a schedule needs."""
    return rows + 3 * capacity


def attach(code: Code, sizes: Record, live: Value, table: Value) -> Record:
    cursors = table.to(INT)
    positions, owners, widths = (cursors + (sizes.rows + index * sizes.capacity) for index in range(3))
    schedule = code.record(Schedule).set(sizes=sizes, live=live)
    return schedule.set(cursors=cursors, positions=positions, owners=owners, widths=widths)


def emit(module: ir.Module, prefix: str) -> None:
    """Defines `begin(schedule)`, `next_chunk(schedule) -> rounds` and `clear_masked(schedule, array, bytes a step)`."""
    with define(module, f"{prefix}begin", ADDRESS) as code:
        schedule, sizes = _records(code)
        schedule.set(rows=0, round=0)
        with code.loop(sizes.rows) as row, code.when(schedule.counts.to(INT32)[row] >= 0):
            schedule.cursors.to(INT)[row] = (sizes.reverse != 0).choose(sizes.steps - 1, 0)
            schedule.rows = row + 1
        schedule.active = schedule.rows

    with define(module, f"{prefix}next_chunk", ADDRESS, result=INT) as code:
        _emit_next_chunk(code)

    with define(module, f"{prefix}clear_masked", ADDRESS, ADDRESS, INT) as code:
        (schedule, sizes), array, size = _records(code), code.arguments[1].to(BYTE), code.arguments[2]
        with code.loop(schedule.rows) as row, code.when(schedule.counts.to(INT32)[row] < sizes.steps):
            owner = schedule.order.to(INT32)[row]
            with code.loop(sizes.steps) as time, code.when(schedule.live.to(BYTE)[owner * sizes.steps + time] == 0):
                clear(code, (array + (owner * sizes.row_stride + time * sizes.time_stride) * size).address, size)


def clear(code: Code, address: Value, size: Value | int) -> None:
    code.call("memset", address, INT32(0), size, result=ADDRESS)


def _records(code: Code) -> tuple[Record, Record]:
    schedule = Record(code.arguments[0], Schedule)
    return schedule, Record(schedule.sizes, Sizes)


def _emit_next_chunk(code: Code) -> None:
    schedule, sizes = _records(code)
    order, counts, live = schedule.order.to(INT32), schedule.counts.to(INT32), schedule.live.to(BYTE)
    cursors, positions, owners, widths = (
        getattr(schedule, n).to(INT) for n in ("cursors", "positions", "owners", "widths")
    )
    steps, capacity, row_stride, time_stride = sizes.steps, sizes.capacity, sizes.row_stride, sizes.time_stride
    direction, masked, first = (sizes.reverse != 0).choose(-1, 1), sizes.masked != 0, schedule.round
    active, rounds, slots = code.variable(schedule.active), code.variable(0), code.variable(0)

    def has_room() -> Value:
        with code.repeat(lambda: (active.value > 0) & (counts[(active.value - 1).at_least(0)] <= first + rounds.value)):
            active.value -= 1
        return (active.value > 0) & (slots.value + active.value <= capacity)

    with code.repeat(has_room):
        with code.loop(active.value) as row:
            owner, time = order[row], code.variable(cursors[row])
            with code.when(masked), code.repeat(lambda: live[owner * steps + time.value] == 0):
                time.value += direction
            positions[slots.value + row] = owner * row_stride + time.value * time_stride
            owners[slots.value + row] = owner
            cursors[row] = time.value + direction
        widths[rounds.value] = active.value
        slots.value += active.value
        rounds.value += 1
    schedule.set(active=active.value, round=first + rounds.value, slots=slots.value)
    code.give(rounds.value)
