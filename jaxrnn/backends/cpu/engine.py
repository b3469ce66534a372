"""Compiling modules to machine code, and registering kernels with XLA.

Machine code must outlive every executable that calls it, so it is never freed. One engine, fed with
object files, keeps that to a fraction of what an engine for each kernel would.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import pathlib
import threading

import jax
import llvmlite.binding as llvm
from llvmlite import ir

from jaxrnn.backends.cpu import kernel, matmul, relay, schedule, threads
from jaxrnn.backends.cpu.program import Program
from jaxrnn.backends.cpu.target import Target

_lock = threading.RLock()  # LLVM's context and XLA's registry are shared by all threads
_registered: set[str] = set()


def register(program: Program, target: Target) -> str:
    """The FFI target that runs `program`.

    An executable holds only this name, which is a hash of the code and the processor. So one that comes from a cache
    or from another process finds the same code, or XLA reports that the name is unknown, and the name says what to do.
    """
    name = f"jaxrnn_{_digest(_generator_version(), target, program)}_stays_in_its_process_use_jax_export"
    with _lock:
        if name not in _registered:
            module = kernel.emit(program, target, name, _runtime(target, program.itemsize))
            _register(name, load(module, target, name))
            _registered.add(name)
    return name


@functools.cache
def rejection(target: Target) -> str | None:
    """What XLA says against our handlers, if it does not take their version of its interface."""
    with _lock:
        name = f"{_runtime(target, 4)}run"  # it answers the question about versions for every kernel
        try:
            _register(name, _engine().get_function_address(name))
        except jax.errors.JaxRuntimeError as error:
            return str(error)
    return None


def _register(name: str, address: int) -> None:
    jax.devices("cpu")  # a handler that XLA rejects before the back end has started would break all of it
    try:
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address)), platform="cpu")
    except jax.errors.JaxRuntimeError as error:
        if "Duplicate FFI handler" not in str(error):  # after a reload, XLA has the same code already
            raise


def load(module: ir.Module, target: Target, name: str) -> int:
    """Compiles and links `module`, and returns the address of its function `name`."""
    with _lock:
        engine = _engine()
        engine.add_object_file(llvm.ObjectFileRef.from_data(_compile(module, target)))
        engine.finalize_object()
        return engine.get_function_address(name)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@functools.cache
def _generator_version() -> str:
    return _digest([path.read_bytes() for path in sorted(pathlib.Path(__file__).parent.glob("*.py"))])


@functools.cache
def _runtime(target: Target, itemsize: int) -> str:
    """Loads the functions that all kernels share, and returns the prefix of their names."""
    module, prefix = ir.Module(), f"jaxrnn_{_digest(target, itemsize)}_"
    threads.emit(module, prefix)
    relay.emit(module, prefix)
    schedule.emit(module, prefix)
    matmul.emit(module, prefix, target, itemsize)
    load(module, target, f"{prefix}run")
    return prefix


def _machine(cpu: str = "", features: str = "") -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, features, opt=2, jit=True)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))  # it outlives this cache and this module
    return engine


@functools.cache  # llvmlite never frees one
def _passes() -> llvm.ModulePassManager:
    """The code is already vectorised and unrolled, so it needs only cleaning up.

    llvmlite's one pass for common subexpressions is NewGVN, which LLVM leaves off because it can miscompile.
    """
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    return passes


def _compile(module: ir.Module, target: Target) -> bytes:
    with _machine(target.cpu, target.features) as machine, llvm.create_context() as context:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        with llvm.parse_assembly(str(module), context) as parsed:
            parsed.verify()
            _passes().run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
            return machine.emit_object(parsed)
