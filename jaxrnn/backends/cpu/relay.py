"""A team of two in which the helper runs the stage before the loop, in slices, while the leader runs the loop.

This suits a loop whose own matmuls are too small to share. The leader runs any slice that it needs and
that the helper has not claimed. Slices are the same whoever runs them, and so are the results.
"""

from __future__ import annotations

from ctypes import c_int64, c_void_p

from llvmlite import ir

from jaxrnn.backends.cpu.builder import ADDRESS, INT, Code, Record, Value, define, structure
from jaxrnn.backends.cpu.teams import Padding, wait_while

SLICE = 24  # slots

# `stage(relay, first, count)` runs the stage; the fields from `arrays` to `team` are its task's.
Relay = structure(
    "Relay",
    start=Padding,
    stage=c_void_p,
    arrays=c_void_p,
    task=c_int64,
    worker=c_int64,
    team=c_void_p,
    slots=c_int64,
    claimed=c_int64,  # slots
    finished=c_int64,  # the end of the helper's last slice
    end=Padding,
)


def emit(module: ir.Module, prefix: str) -> None:
    """Defines `run_ahead`, which is work to offer a team, and `await_slots(relay, ready, needed) -> ready`."""

    def run(code: Code, relay: Record, first: Value) -> None:
        code.call(relay.stage, relay, first, (relay.slots - first).at_most(SLICE))

    with define(module, f"{prefix}run_ahead", ADDRESS, INT, INT) as code:
        relay, first = Record(code.arguments[0], Relay), code.variable(0)

        def claim() -> Value:
            first.value = relay.field("claimed").atomic("add", SLICE)
            return first.value < relay.slots

        with code.repeat(claim):
            run(code, relay, first.value)
            relay.field("finished").atomic("xchg", first.value + SLICE)

    with define(module, f"{prefix}await_slots", ADDRESS, INT, INT, result=INT) as code:
        relay, ready = Record(code.arguments[0], Relay), code.variable(code.arguments[1])
        with code.repeat(lambda: ready.value < code.arguments[2]):
            start = ready.value
            is_mine = relay.field("claimed").atomic("max", start + SLICE) == start
            with code.when(is_mine):
                run(code, relay, start)
            wait_while(code, lambda: (is_mine == 0) & (relay.field("finished").acquire() <= start))
            ready.value = start + SLICE
        code.give(ready.value)
