"""The code for a program: the task that takes its rows through all their steps, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from jaxrnn.backends.cpu import matmul, passes, schedule
from jaxrnn.backends.cpu.builder import ADDRESS, BYTE, FLOATS, INT, INT32, Code, Pointer, Record, Value, define
from jaxrnn.backends.cpu.program import COUNTS, LIVE, ORDER, SIZES, Buffer, Matmul, Place, Program, Stage, Total
from jaxrnn.backends.cpu.relay import Relay
from jaxrnn.backends.cpu.target import LINE, Target
from jaxrnn.backends.cpu.teams import Seat
from jaxrnn.backends.cpu.threads import Array, Sizes

BAND = 144  # rows of a total taken at once, so that their left factor stays in the cache


def emit(program: Program, target: Target, name: str, runtime: str) -> ir.Module:
    """A module whose function `name` is an FFI handler. The runtime's functions begin with `runtime`."""
    module = ir.Module()
    with define(module, f"{name}_before", ADDRESS, INT, INT) as before:
        relay, first, count = Record(before.arguments[0], Relay), *before.arguments[1:]
        own = relay.arrays, relay.task, relay.worker, relay.team
        _Task(before, program, target, runtime, own).stage(program.before, first, count, {})
    with define(module, f"{name}_task", ADDRESS, INT, INT, ADDRESS) as task:
        _Task(task, program, target, runtime, task.arguments).emit(before.function)
    with define(module, name, ADDRESS, result=ADDRESS) as code:
        code.give(code.call(f"{runtime}run", code.arguments[0], task.function, result=ADDRESS))
    return module


def total_shape(total: Total, lanes: int) -> tuple[int, int, int]:
    """A task's share of a total, in panels like a packed weight, so that it is swept in the order of memory."""
    panel = matmul.PANEL * lanes
    return -(-total.right.width // panel), total.left.width if total.left else 1, panel


class _Task:
    def __init__(self, code: Code, program: Program, target: Target, runtime: str, own: Sequence[Value]) -> None:
        self.code, self.program, self.runtime = code, program, runtime
        self.real, self.lanes = FLOATS[program.itemsize], target.lanes(program.itemsize)
        arrays, self.task, self.worker, self.team = own
        self.arrays = Record(arrays, Array)
        self.sizes = sizes = Record(self.arrays[SIZES].data, Sizes)
        self.group = self.task // sizes.parts
        table = self.array(program.scratch_index + 1, self.worker, INT32)
        self.schedule = schedule.attach(code, sizes, self.array(LIVE, self.group, BYTE).address, table.address)
        self.positions, self.owners = self.schedule.positions.to(INT), self.schedule.owners.to(INT)
        self.product = code.record(matmul.Product)
        self.one = code.allocate(self.real)
        self.one[0] = 1.0

        free = self.array(program.scratch_index, self.worker)
        self.scratch: dict[Buffer, Pointer] = {}
        states = [state for _, state, _ in program.states]
        for buffer in *states, *map(_next, states), *program.temporaries:
            self.scratch[buffer] = free
            free += (sizes.capacity if buffer.place is Place.CHUNK else sizes.rows) * self.pitch(buffer)
        self.bases = {index: self.array(index, self.group) for index in range(COUNTS + 1, program.scratch_index)}
        self.bases |= {total.array: self.array(total.array, self.task) for total in program.totals}

    def array(self, index: int, entry: Value, element: ir.Type | None = None) -> Pointer:
        return self.arrays[index].data.to(element or self.real) + entry * self.arrays[index].stride

    def pitch(self, buffer: Buffer) -> int:
        return buffer.pitch(self.program.itemsize)

    def call(self, name: str, *arguments: Any, **options: Any) -> Value:
        return self.code.call(self.runtime + name, *arguments, **options)

    def emit(self, before: ir.Function) -> None:
        code, program, sizes = self.code, self.program, self.sizes
        for total in program.totals:
            size = math.prod(total_shape(total, self.lanes)) * program.itemsize
            schedule.clear(code, self.bases[total.array].address, size)
        with code.loop(sizes.blocks) as block:
            first = (self.task % sizes.parts * sizes.blocks + block) * sizes.rows
            order, counts = (self.array(index, self.group, INT32) + first for index in (ORDER, COUNTS))
            self.call("begin", self.schedule.set(order=order, counts=counts))
            with code.loop(self.schedule.rows) as row:
                for start, state, _ in program.states:
                    self.copy(self.scratch[state] + row * self.pitch(state), self.by_row(start, order[row]), state)
            self.chunks(before)
            with code.loop(self.schedule.rows) as row:
                last = self.states(counts[row])
                for _, state, final in program.states:
                    self.copy(self.by_row(final, order[row]), last[state] + row * self.pitch(state), state)
            for output in program.outputs:
                self.call("clear_masked", self.schedule, self.bases[output.index], output.width * program.itemsize)

    def by_row(self, buffer: Buffer, index: Value) -> Pointer:
        return self.bases[buffer.index] + index * buffer.width

    def copy(self, destination: Pointer, source: Pointer, buffer: Buffer) -> None:
        self.code.call("memcpy", destination, source, buffer.width * self.program.itemsize, result=ADDRESS)

    def states(self, rounds: Value) -> dict[Buffer, Pointer]:
        """Where the state and the next state are after `rounds`."""
        places, is_even = {}, (rounds & 1) == 0
        for _, state, _ in self.program.states:
            for one, other in (state, _next(state)), (_next(state), state):
                places[one] = is_even.choose(self.scratch[one].address, self.scratch[other].address).to(self.real)
        return places

    def chunks(self, before: ir.Function) -> None:
        code, program = self.code, self.program
        rounds, done = code.variable(0), code.variable(0)
        team, relays = self.team, self.sizes.relays != 0
        rounds_team = relays.choose(code.record(Seat).set(size=1).address, team)  # a relay's helper is busy
        relay = code.record(Relay).set(
            stage=before, arrays=self.arrays, task=self.task, worker=self.worker, team=rounds_team
        )

        def has_chunk() -> Value:
            rounds.value = self.call("next_chunk", self.schedule, result=INT)
            return rounds.value > 0

        with code.repeat(has_chunk):
            slots, widths, first = self.schedule.slots, self.schedule.widths.to(INT), code.variable(0)
            ready = code.variable(relays.choose(0, slots))
            with code.when(relays):
                relay.set(slots=slots, claimed=0, finished=0)
                self.call("offer", team, code.address_of(f"{self.runtime}run_ahead"), relay)
            with code.when(relays == 0):
                code.call(before.name, relay, 0, slots)
            self.team = rounds_team
            with code.loop(rounds.value) as index:
                width = widths[index]
                with code.when(first.value + width > ready.value):
                    ready.value = self.call("await_slots", relay, ready.value, first.value + width, result=INT)
                with code.when(relays):
                    self.fetch_products(first.value + width, (first.value + 2 * width).at_most(slots))
                self.stage(program.during, first.value, width, self.states(done.value))
                first.value += width
                done.value += 1
            with code.when(relays):
                self.call("collect", team)
            self.team = team
            self.stage(program.after, 0, slots, {})
            for total in program.totals:
                self.accumulate(total, slots)

    def fetch_products(self, first: Value, stop: Value) -> None:
        """Starts to bring in these slots of the matmuls before the loop, which are in another core's cache."""
        for result in (item.result for item in self.program.before if isinstance(item, Matmul)):
            pitch = self.pitch(result)
            with self.code.loop(stop * pitch, start=first * pitch, step=LINE // self.program.itemsize) as offset:
                (self.scratch[result] + offset).prefetch()

    def stage(self, stage: Stage, first: Any, rows: Value, states: dict[Buffer, Pointer]) -> None:
        """Runs `stage` on `rows` rows, which have the slots from `first` on."""

        def row_of(buffer: Buffer, row: Any) -> Pointer:
            if buffer.is_scratch:
                index = first + row if buffer.place is Place.CHUNK else row
                return (states.get(buffer) or self.scratch[buffer]) + index * self.pitch(buffer)
            if buffer.place is Place.WEIGHT:
                return self.bases[buffer.index]
            return self.by_row(buffer, (self.owners if buffer.place is Place.ROW else self.positions)[first + row])

        for item in stage:
            if isinstance(item, Matmul):
                vector, panel = item.vector, matmul.PANEL * self.lanes
                self.product.set(a=row_of(vector.buffer, 0) + vector.offset, a_row=self.pitch(vector.buffer), a_depth=1)
                self.product.set(b=row_of(item.weight, 0), b_depth=panel, b_panel=panel * item.depth)
                self.product.set(c=row_of(item.result, 0), c_row=self.pitch(item.result), c_panel=panel, adds=0)
                self.multiply(rows, item.depth, item.result.width)
            else:
                with self.code.loop(rows) as row:
                    passes.emit(self.code, item, lambda buffer: row_of(buffer, row), self.real, self.lanes)

    def accumulate(self, total: Total, slots: Value) -> None:
        (_, height, panel), left, right = total_shape(total, self.lanes), total.left, total.right
        self.product.set(a_row=1, a_depth=self.pitch(left) if left else 0, adds=1)
        self.product.set(b=self.scratch[right], b_depth=self.pitch(right), b_panel=panel)
        with self.code.loop(height, step=BAND) as top:
            self.product.set(a=(self.scratch[left] if left else self.one) + top)
            self.product.set(c=self.bases[total.array] + top * panel, c_row=panel, c_panel=height * panel)
            self.multiply(self.code.value(height - top).at_most(BAND), slots, right.width)

    def multiply(self, rows: Any, depth: Any, width: int) -> None:
        self.call("multiply", self.team, self.product.set(rows=rows, depth=depth, vectors=-(-width // self.lanes)))


def _next(state: Buffer) -> Buffer:
    return Buffer(Place.NEXT, state.index, state.width)
