"""The most multiply-adds that the device does in a second: the bar that no contender can pass."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from llvmlite import binding, ir

from benchmarks import machine

# Independent sums: enough to hide the latency of the multiply-add units, and few enough to stay in registers.
CHAINS = 12
TRIALS = 15


@functools.cache
def flops_per_second(dtype: str) -> float:
    """A CPU computes half precision in float32, so it is held to that peak."""
    return cpu_peak(dtype == "float64") if jax.default_backend() == "cpu" else _matmul_peak(dtype)


def _best_time(call: Callable[[], object]) -> float:
    times = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _matmul_peak(dtype: str, size: int = 8192) -> float:
    with machine.precision(dtype):
        matrix, multiply = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.matmul)
        return 2 * size**3 / _best_time(lambda: multiply(matrix, matrix).block_until_ready())


def cpu_peak(double: bool, iterations: int = 10_000_000) -> float:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    bits = 512 if features.get("avx512f") else 256 if features.get("avx") else 128
    lanes = bits // (64 if double else 32)
    # Arm cores have up to four multiply-add units, and twice the registers to feed them from.
    chains = CHAINS if features.get("sse2") else 2 * CHAINS
    target = binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(), features=features.flatten(), opt=3
    )
    module = binding.parse_assembly(str(_multiply_add_loop(double, lanes, chains)))
    cores = machine.cores()
    with binding.create_mcjit_compiler(module, target) as engine, concurrent.futures.ThreadPoolExecutor(cores) as pool:
        engine.finalize_object()
        # ctypes lets go of the interpreter's lock during the call, so the threads run side by side.
        loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(engine.get_function_address("loop"))
        buffers = [ctypes.create_string_buffer((chains + 1) * bits // 8) for _ in range(cores)]
        seconds = _best_time(lambda: list(pool.map(functools.partial(loop, iterations), buffers)))
    return 2 * lanes * chains * iterations * cores / seconds


def _multiply_add_loop(double: bool, lanes: int, chains: int) -> ir.Module:
    """`loop(n, vectors)` adds the square of the last vector to each of the others, n times."""
    module, integer = ir.Module(), ir.IntType(64)
    vector = ir.VectorType(ir.DoubleType() if double else ir.FloatType(), lanes)
    name = f"llvm.fmuladd.v{lanes}f{64 if double else 32}"
    multiply_add = ir.Function(module, ir.FunctionType(vector, [vector] * 3), name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [integer, vector.as_pointer()]), "loop")
    before, body, after = (function.append_basic_block(label) for label in ("before", "body", "after"))

    builder = ir.IRBuilder(before)
    addresses = [builder.gep(function.args[1], [integer(index)]) for index in range(chains + 1)]
    *starts, factor = (builder.load(address, align=1) for address in addresses)
    builder.branch(body)

    builder.position_at_end(body)
    count, *sums = (builder.phi(kind) for kind in (integer, *[vector] * chains))
    remaining = builder.sub(count, integer(1))
    updated = [builder.call(multiply_add, [factor, factor, total]) for total in sums]
    for phi, first, following in zip([count, *sums], [function.args[0], *starts], [remaining, *updated], strict=True):
        phi.add_incoming(first, before)
        phi.add_incoming(following, body)
    builder.cbranch(builder.icmp_signed(">", remaining, integer(0)), body, after)

    builder.position_at_end(after)
    for total, address in zip(updated, addresses, strict=False):
        builder.store(total, address, align=1)
    builder.ret_void()
    return module
