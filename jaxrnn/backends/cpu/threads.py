"""The entry point that XLA calls, and the sharing of tasks among XLA's threads.

Whoever is free claims the next task, the calling thread included, and nobody waits for a thread that has not
started, so a busy pool cannot deadlock a call. What a task computes never depends on who runs it.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes import c_int32, c_int64, c_void_p

from llvmlite import ir

from jaxrnn.backends.cpu import ffi, teams
from jaxrnn.backends.cpu.builder import ADDRESS, BYTE, INT, INT32, Code, Record, Value, define, structure
from jaxrnn.backends.cpu.teams import CLOSED, Padding, Seat, wait_while

# A call's first operand. `division.Division` says what those from `parts` to `relays` mean.
SIZES = "groups parts blocks rows capacity workers team relays steps row_stride time_stride reverse masked".split()  # noqa: SIM905
Sizes = structure("Sizes", **dict.fromkeys(SIZES, c_int32))

# Every buffer leads with an axis of groups, tasks or workers; `stride` is 0 if they all share one entry.
Array = structure("Array", data=c_void_p, stride=c_int64)
Job = structure(
    "Job", kernel=c_void_p, arrays=c_void_p, seats=c_void_p, tasks=c_int64, team=c_int64,
    claimed=c_int64, done=c_int64, started=c_int64, owners=c_int64, end=Padding,
)  # fmt: skip

HUGE_PAGE, ADVISE_HUGE_PAGES = 2**21, 14


def emit(module: ir.Module, prefix: str) -> None:
    """Defines `run(frame, kernel)`, which calls `kernel(arrays, task, worker, team)`, and the functions of teams."""
    teams.emit(module, prefix)
    _emit_work(module, prefix)
    _emit_run(module, prefix)


def _emit_work(module: ir.Module, prefix: str) -> None:
    # Each seat of a team counts as a task. Its leader comes first, so nobody sits before the leader has started.
    with define(module, f"{prefix}work", ADDRESS) as code:
        job = Record(code.arguments[0], Job)
        worker, task = job.field("started").atomic("add", 1), code.variable(0)

        def claim() -> Value:
            task.value = job.field("claimed").atomic("add", 1)
            return task.value < job.tasks

        with code.repeat(claim):
            seat = task.value % job.team
            # Without teams there is one seat, which no task writes to.
            leader = Record(job.seats, Seat)[(job.team > 1).choose(task.value - seat, 0)]
            with code.when(seat == 0):
                with code.when(job.team > 1):
                    leader.size = job.team
                code.call(job.kernel, job.arrays, task.value // job.team, worker, leader)
                with code.when(job.team > 1):
                    leader.field("offered").atomic("xchg", CLOSED)
            with code.when(seat != 0):
                code.call(f"{prefix}sit", leader, seat)
            job.field("done").atomic("add", 1)

    # A helper may start after the call has returned, so the last owner of the job frees it.
    with define(module, f"{prefix}release", ADDRESS) as code:
        job = Record(code.arguments[0], Job)
        with code.when(job.field("owners").atomic("add", -1) == 1):
            code.call("free", job)

    with define(module, f"{prefix}help", ADDRESS) as code:
        code.call(f"{prefix}work", *code.arguments)
        code.call(f"{prefix}release", *code.arguments)


def _emit_run(module: ir.Module, prefix: str) -> None:
    with define(module, f"{prefix}run", ADDRESS, ADDRESS, result=ADDRESS) as code:
        frame, kernel = Record(code.arguments[0], ffi.CallFrame), code.arguments[1]
        _answer_version_query(code, frame)
        sizes = Record(Record(frame.args.items.to(ADDRESS)[0], ffi.Buffer).data, Sizes)
        tasks, workers = sizes.groups * sizes.parts * sizes.team, sizes.workers
        arrays_end = ctypes.sizeof(Job) + (frame.args.size + frame.rets.size) * ctypes.sizeof(Array)
        seats = (sizes.team > 1).choose(tasks, 1)
        job = Record(code.call("calloc", 1, arrays_end + seats * ctypes.sizeof(Seat), result=ADDRESS), Job)
        job.set(kernel=kernel, arrays=job[1], seats=job.address.to(BYTE) + arrays_end)
        job.set(tasks=tasks, team=sizes.team, owners=workers)
        _describe(code, frame.args, Record(job.arrays, Array), fresh=False)
        _describe(code, frame.rets, Record(job.arrays, Array)[frame.args.size], fresh=True)

        api = Record(frame.api, ffi.Api)
        request = _request(code, ffi.ScheduleArgs).set(ctx=frame.ctx, task=module.globals[f"{prefix}help"], data=job)
        with code.loop(workers, start=1):
            error = code.call(api.schedule, request, result=ADDRESS)
            with code.when(error != None):  # noqa: E711 - there is no pool, so this thread does all the work
                code.call(api.error_destroy, _request(code, ffi.DestroyArgs).set(error=error))
                code.call(f"{prefix}release", job)
        code.call(f"{prefix}work", job)
        wait_while(code, lambda: job.field("done").acquire() < tasks)
        code.call(f"{prefix}release", job)


def _request(code: Code, kind: type[ctypes.Structure]) -> Record:
    return code.record(kind).set(struct_size=ctypes.sizeof(kind), extension_start=None)


def _answer_version_query(code: Code, frame: Record) -> None:
    extension = Record(frame.extension_start, ffi.MetadataExtension)
    with code.when(extension.address != None), code.when(extension.type == ffi.METADATA_EXTENSION):  # noqa: E711
        major, minor = ffi.API_VERSION
        version = Record(extension.metadata, ffi.Metadata).set(traits=0).api_version
        version.set(
            struct_size=ctypes.sizeof(ffi.Version), extension_start=None, major_version=major, minor_version=minor
        )
        code.give(None)


def _describe(code: Code, buffers: Record, arrays: Record, fresh: bool) -> None:
    with code.loop(buffers.size) as index:
        buffer = Record(buffers.items.to(ADDRESS)[index], ffi.Buffer)
        entries, size = buffer.dims.to(INT)[0], code.variable(1)
        with code.loop(buffer.rank, start=1) as axis:
            size.value *= buffer.dims.to(INT)[axis]
        arrays[index].set(data=buffer.data, stride=(entries == 1).choose(0, size.value))
        if fresh and sys.platform == "linux":
            _ask_for_huge_pages(code, buffer.data, 4 * entries * size.value)  # no result has narrower elements


def _ask_for_huge_pages(code: Code, data: Value, size: Value) -> None:
    """XLA's large results are new memory, and faulting it in by small pages can take as long as the kernel."""
    start = data.cast("ptrtoint", INT)
    first, last = (start + HUGE_PAGE - 1) & -HUGE_PAGE, (start + size) & -HUGE_PAGE
    with code.when(last > first):
        code.call("madvise", first.cast("inttoptr", ADDRESS), last - first, INT32(ADVISE_HUGE_PAGES), result=INT32)
