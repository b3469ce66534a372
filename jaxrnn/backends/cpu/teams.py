"""Several threads on one task, for when there are more cores than rows.

The team's leader runs the loop and offers a share of each large matmul to every seat. It takes back any share that
nobody has claimed, so it never waits for a thread that has not started.
"""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_int64, c_void_p

from llvmlite import ir

from jaxrnn.backends.cpu.builder import ADDRESS, INT, INT32, Code, Record, Value, define, structure
from jaxrnn.backends.cpu.target import LINE

Padding = c_int64 * (2 * LINE // 8)  # keeps what two threads write out of each other's cache lines

# A team is an array of seats, its leader's first. Offers are numbered from 1.
Seat = structure(
    "Seat",
    offered=c_int64,  # this and the next three are the leader's
    work=c_void_p,
    request=c_void_p,
    size=c_int64,
    gap=Padding,
    claimed=c_int64,  # the last offer for which someone took this seat's share
    done=c_int64,
    end=Padding,
)

CLOSED = -1  # offered by a leader that has finished
SPINS, YIELDS, NAP_MICROSECONDS = 2000, 2000, 50


def wait_while(code: Code, condition: Callable[[], Value]) -> None:
    """Spins, then yields, then naps, so that a long wait leaves the core to the thread that it waits for."""
    tries = code.variable(0)
    with code.repeat(condition):
        tries.value += 1
        with code.when(tries.value > SPINS):
            code.call("sched_yield", result=INT32)
        with code.when(tries.value > SPINS + YIELDS):
            code.call("usleep", INT32(NAP_MICROSECONDS), result=INT32)


def emit(module: ir.Module, prefix: str) -> None:
    """Defines `offer(team, work, request)`, `collect(team)` and `sit(team, index)`.

    An offer asks for `work(request, index, size)` for each index from 1, and `collect` returns when all are done.
    """

    def take(code: Code, leader: Record, index: Value, offer: Value) -> None:
        with code.when(leader[index].field("claimed").atomic("max", offer) < offer):
            code.call(leader.work, leader.request, index, leader.size)
            leader[index].field("done").atomic("xchg", offer)

    with define(module, f"{prefix}offer", ADDRESS, ADDRESS, ADDRESS) as code:
        team, work, request = code.arguments
        Record(team, Seat).set(work=work, request=request).field("offered").atomic("add", 1)

    with define(module, f"{prefix}collect", ADDRESS) as code:
        leader = Record(code.arguments[0], Seat)
        offer = leader.offered
        with code.loop(leader.size, start=1) as index:
            take(code, leader, index, offer)
        with code.loop(leader.size, start=1) as index:
            wait_while(code, lambda: leader[index].field("done").acquire() != offer)

    with define(module, f"{prefix}sit", ADDRESS, INT) as code:
        leader, index = Record(code.arguments[0], Seat), code.arguments[1]
        seen = code.variable(0)
        with code.repeat(lambda: seen.value != CLOSED):
            wait_while(code, lambda: leader.field("offered").acquire() == seen.value)
            seen.value = leader.field("offered").acquire()
            take(code, leader, index, seen.value)
