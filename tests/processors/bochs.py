"""Runs kernels with AVX-512 instructions on a host that lacks them.

Bochs emulates those, but is far too slow for JAX. So the tests run on the host, with each 16-lane vector in halves,
and every call of a kernel is recorded. Bochs then repeats the calls with no operating system, on the same IR compiled
for AVX-512, and must get the same bits.
"""

import ctypes
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxrnn.backends.cpu import engine, ffi, maths
from jaxrnn.backends.cpu.target import Target

TARGET = Target("icelake-server", "", vector_bytes=64, registers=32)
TYPES = {2: np.int8, 4: np.int32, 11: np.float32, 12: np.float64}  # by XLA_FFI_DataType
SCRATCH = 2  # the last results, which differ with the threads' timing
CODE, DATA = 2**20, 2**24  # addresses in the emulated machine
Handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ffi.CallFrame))
_handlers = []  # XLA holds only their addresses


class Call(NamedTuple):
    name: str
    operands: list
    results: list


def arrays(buffers):
    for address in (ctypes.c_void_p * buffers.size).from_address(buffers.items):
        buffer = ffi.Buffer.from_address(address)
        shape, dtype = (ctypes.c_int64 * buffer.rank).from_address(buffer.dims)[:], np.dtype(TYPES[buffer.dtype])
        yield np.ndarray(shape, dtype, (ctypes.c_char * (np.prod(shape) * dtype.itemsize)).from_address(buffer.data))


def record(calls):
    """From now on, appends each distinct call of a kernel to `calls`."""
    register, seen = engine._register, set()

    def register_recorder(name, address):
        def run(frame):
            if frame[0].extension_start:  # XLA asks for the version
                return Handler(address)(frame)
            operands, results = list(arrays(frame[0].args)), list(arrays(frame[0].rets))
            for result in results:
                result.fill(0)  # a total's padding is never written
            error = Handler(address)(frame)
            if (key := hash((name, *(operand.tobytes() for operand in operands)))) not in seen:
                seen.add(key)
                calls.append(Call(name, [*map(np.copy, operands)], [*map(np.copy, results)]))
            return error

        _handlers.append(Handler(run))
        register(name, ctypes.cast(_handlers[-1], ctypes.c_void_p).value)

    engine._register = register_recorder


class Memory(bytearray):
    """What the emulated machine has from `DATA` on."""

    def add(self, value):
        self.extend(bytes(-len(self) % 64))
        address = DATA + len(self)
        self.extend(bytes(value))
        return address

    def add_buffers(self, arrays):
        """The structure that describes `arrays`, and their addresses."""
        places = [self.add(array.tobytes()) for array in arrays]
        items = [
            self.add(ffi.Buffer(data=place, rank=array.ndim, dims=self.add(np.int64(array.shape).tobytes())))
            for array, place in zip(arrays, places, strict=True)
        ]
        return ffi.Buffers(size=len(arrays), items=self.add(np.int64(items).tobytes())), places


def replay(calls, objects, folder):
    """Whether every call gives the same results with AVX-512."""
    memory, source, places = Memory(), [".text", ".globl replay", "replay: push %rax"], []
    for call in calls:
        operands, _ = memory.add_buffers(call.operands)
        results, addresses = memory.add_buffers([*map(np.zeros_like, call.results)])
        frame = memory.add(ffi.CallFrame(args=operands, rets=results))
        source += [f"movq $api, {frame + ffi.CallFrame.api.offset}", f"mov ${frame}, %edi", f"call {call.name}"]
        places.append(addresses)
    after = emulate("\n".join([*source, "pop %rax", "ret", ""]), objects, memory, folder)

    # Functions of the C library come from another one there, so kernels that call them agree only to rounding.
    symbols = [subprocess.check_output(["nm", "-j", path], text=True).split() for path in objects]
    library = {name + suffix for name in [*maths.LIBM, "sincos"] for suffix in ("", "f")}
    rounded = {name for names in symbols if library & set(names) for name in names}
    wrong = 0
    for call, addresses in zip(calls, places, strict=True):
        for wanted, address in zip(call.results[:-SCRATCH], addresses, strict=False):
            got = np.ndarray(wanted.shape, wanted.dtype, after, address - DATA)
            limit = 1e-5 * (1 + np.abs(wanted).max()) if call.name in rounded else 0
            signs_agree = limit or (np.signbit(got) == np.signbit(wanted))[~np.isnan(wanted)].all()
            wrong += not (signs_agree and np.allclose(got, wanted, rtol=0, atol=limit, equal_nan=True))
    exact = sum(call.name not in rounded for call in calls)
    print(f"Bochs ran {len(calls)} calls, and {exact} were compared bit for bit. {wrong} results differ.")
    return bool(calls) and not wrong


def emulate(source, objects, memory, folder):
    """What `memory` holds after the function `replay` of this assembly `source` has run."""
    end = DATA + len(memory)
    (folder / "replay.s").write_text(source)
    (folder / "layout").write_text(
        f"""SECTIONS {{
            .boot 0x7C00 : AT(0) {{ *(.boot) }}
            .rest {CODE} : AT(512) {{ disk_start = .; *(.text* .ltext* .rodata* .lrodata* .data* .ldata* .bss* .got*) }}
            /DISCARD/ : {{ *(.eh_frame .note* .comment .debug*) }}
            disk_end = {end};
        }}"""
    )
    parts = [Path(__file__).with_name("boot.s"), "replay.s", *objects, "/usr/lib/x86_64-linux-musl/libc.a"]
    flags = ["-nostdlib", "-static", "-Wl,-T,layout,--oformat=binary,--build-id=none,-z,noexecstack"]
    subprocess.run(["cc", *flags, *parts, "-o", "code"], cwd=folder, check=True)
    disk = (folder / "code").read_bytes().ljust(512 + DATA - CODE, b"\0") + memory
    (folder / "disk").write_bytes(disk + bytes(-len(disk) % (512 * 16 * 63)))  # whole cylinders
    (folder / "commands").write_text(f'continue\nwritemem "memory" {DATA} {len(memory)}\nquit\n')
    settings = [
        "cpu: model=corei7_icelake_u, reset_on_triple_fault=0",
        "megs: 1024",
        "romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot",
        "vgaromimage: file=/usr/share/bochs/VGABIOS-lgpl-latest",
        "ata0-master: type=disk, path=disk",
        "boot: disk",
        "display_library: term",
        "sound: driver=dummy",
        "magic_break: enabled=1",
        "panic: action=fatal",
    ]
    (folder / "settings").write_text("\n".join([*settings, ""]))
    command = ["bochs", "-q", "-f", "settings", "-rc", "commands"]
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"TERM": "vt100"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (folder / "memory").exists(), done.stderr[-3000:]
    return (folder / "memory").read_bytes()
