"""Runs kernels on copies of their buffers that lie between pages which nothing may touch.

A stray access ends the process. Each group's, task's or worker's entry of a buffer has pages of its own, operands are
read-only, results and scratch begin as NaN, and all of them are unmapped as soon as the kernel returns.
"""

import ctypes
import math
import mmap

import jax
import numpy as np

from jaxrnn.backends.cpu import engine, ffi, target

ITEMSIZES = {2: 1, 4: 4, 11: 4, 12: 8}  # XLA's numbers for int8, int32, float32 and float64
SCRATCH_BUFFERS = 2  # the last results, whose entries end in a gap that the kernel has no use for
NO_ACCESS = 0

Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_handlers = {}  # XLA keeps their addresses for good


def install(monkeypatch):
    """Guards every kernel that is lowered from now on. Returns a list that gains a name with each guarded call."""
    register, calls = engine.register, []

    def register_guarded(program, processor):
        plain = register(program, processor)
        name, handler = f"{plain}_guarded_{len(_handlers)}", Handler(engine._engine().get_function_address(plain))

        @Handler
        def guarded(address):
            frame = ffi.CallFrame.from_address(address)
            if frame.extension_start:  # a question about versions
                return handler(address)
            for at_end in False, True:
                _call(handler, frame, at_end)
            calls.append(plain)
            return None

        _handlers[name] = guarded
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(guarded), platform="cpu")
        return name

    monkeypatch.setattr(engine, "register", register_guarded)
    return calls


def _call(handler, frame, at_end):
    operands = [_Copy(buffer, at_end) for buffer in _buffers(frame.args)]
    gaps = [0] * (frame.rets.size - SCRATCH_BUFFERS) + [target.LINE] * SCRATCH_BUFFERS
    results = [_Copy(buffer, at_end, gap) for buffer, gap in zip(_buffers(frame.rets), gaps, strict=True)]
    for copy in operands:
        copy.entries[:] = copy.original
        copy.protect(mmap.PROT_READ)
    for copy in results:
        copy.entries[:] = 255
        copy.protect(mmap.PROT_READ | mmap.PROT_WRITE)

    tables = [np.uintp([ctypes.addressof(copy.buffer) for copy in copies]) for copies in (operands, results)]
    changed = ffi.CallFrame.from_buffer_copy(frame)
    changed.args.items, changed.rets.items = (table.ctypes.data for table in tables)
    assert handler(ctypes.addressof(changed)) is None
    for copy in results:
        copy.original[:] = copy.entries


def _buffers(buffers):
    return map(ffi.Buffer.from_address, (ctypes.c_void_p * buffers.size).from_address(buffers.items))


class _Copy:
    """A buffer whose entries each begin just after a guard page, or end just before one."""

    def __init__(self, buffer, at_end, gap=0):
        shape, itemsize = (ctypes.c_int64 * buffer.rank).from_address(buffer.dims)[:], ITEMSIZES[buffer.dtype]
        count = shape[0] if buffer.rank > 1 else 1
        memory = (ctypes.c_uint8 * (math.prod(shape) * itemsize)).from_address(buffer.data)
        size = len(memory) // count - gap * itemsize
        self.original = np.frombuffer(memory, np.uint8).reshape(count, -1)[:, :size]

        self.room = size + -size % mmap.PAGESIZE
        stride = mmap.PAGESIZE + self.room
        self.pages = np.frombuffer(mmap.mmap(-1, count * stride + mmap.PAGESIZE), np.uint8)
        self.rooms = self.pages[mmap.PAGESIZE :].reshape(count, stride)[:, : self.room]
        self.entries = self.rooms[:, self.room - size :] if at_end else self.rooms[:, :size]

        self.dims = np.int64([count, stride // itemsize])
        self.buffer = ffi.Buffer.from_buffer_copy(buffer)
        start = self.rooms.ctypes.data + (self.room - size) * at_end
        self.buffer.data, self.buffer.rank, self.buffer.dims = start, 2, self.dims.ctypes.data

    def protect(self, access):
        mprotect = ctypes.CDLL(None).mprotect
        mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        assert mprotect(self.pages.ctypes.data, len(self.pages), NO_ACCESS) == 0
        for room in self.rooms if self.room else ():
            assert mprotect(room.ctypes.data, self.room, access) == 0
