"""The kernel among other threads and processes."""

import ctypes
import functools
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.sharding import PartitionSpec
from llvmlite import ir
from random_cells import SOAK
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn.backends.cpu import division, engine, maths, target, teams
from jaxrnn.backends.cpu.builder import ADDRESS, INT, define
from jaxrnn.backends.cpu.division import Division

soak_only = pytest.mark.skipif(not SOAK, reason="`make soak` runs it")
PATIENCE = 300  # seconds, after which a thread that has not come never will


def call_python(code, callback):
    return code.call(code.value(ctypes.cast(callback, ctypes.c_void_p).value).cast("inttoptr", ADDRESS), result=INT)


def flushes_denormals():
    return sys.float_info.min / 2 == 0


def test_every_thread_flushes_denormals_while_it_runs_a_kernel_and_the_caller_not_afterwards(monkeypatch):
    """Otherwise fading values would be slow, and a row's bits would depend on the thread that claimed it."""
    seen, both = [], threading.Barrier(2)

    @ctypes.CFUNCTYPE(ctypes.c_int64)
    def report():
        seen.append(flushes_denormals())
        return both.wait(PATIENCE)  # so no thread can run both rows

    def reporting(x):
        call_python(x.code, report)
        return x

    monkeypatch.setitem(maths.FUNCTIONS, "ceil", reporting)
    monkeypatch.setattr(engine, "_generator_version", lambda: "reporting")  # so that no other test gets this kernel
    shares = Division(parts=2, blocks=1, rows=1, capacity=1, workers=2, team=1)
    monkeypatch.setattr(division, "divide", lambda *_: shares)
    cell = jaxrnn.as_cell(lambda _, h, x: (jnp.ceil(h + x), ()), (), lambda _: 0.0, input_rank=0)

    def run(xs):
        return jaxrnn.scan(cell, xs, backend="kernel")[0]

    def after_large_work(xs):
        return run(xs + jnp.sin(xs[0] + jnp.arange(1e6, dtype=xs.dtype)).min())

    def after_a_callback(xs):
        return run(jax.pure_callback(np.negative, jax.ShapeDtypeStruct(xs.shape, xs.dtype), xs))

    callers = run, after_large_work, after_a_callback  # XLA starts the kernel on a different kind of thread for each
    for caller in callers:
        jax.jit(caller)(np.ones((2, 1), np.float32)).block_until_ready()
    assert seen == [True] * 2 * len(callers)
    assert not both.broken
    assert not flushes_denormals()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts the sleeps of one thread")
def test_a_thread_that_waits_long_sleeps():
    import resource

    awake, naps = 5000, 20  # tries
    sleeps = []

    @ctypes.CFUNCTYPE(ctypes.c_int64)
    def count_sleeps():
        sleeps.append(resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)
        return 0

    module = ir.Module()
    with define(module, "test_waiting") as code:
        count = code.variable(0)

        def is_waiting():
            count.value += 1
            with code.when(count.value > awake):
                call_python(code, count_sleeps)
            return count.value <= awake + naps

        teams.wait_while(code, is_waiting)
    ctypes.CFUNCTYPE(None)(engine.load(module, target.host(), "test_waiting"))()
    assert sleeps[-1] - sleeps[0] >= naps / 2  # a nap that is over before the thread has left its core does not count


def test_threads_that_compile_different_kernels_while_others_run():
    count = 12 if SOAK else 2
    cells, xs = [drawn(jaxrnn.Elman.init, 2, 40 + index) for index in range(count)], normal(5, 4, 2)
    running = jax.jit(lambda: jaxrnn.scan(cells[0], xs, backend="kernel")).lower().compile()
    first, finished = jax.device_get(running()), threading.Event()

    def keep_calling():
        while not finished.wait(0.01):
            assert_close(running(), first, 0)

    with ThreadPoolExecutor(3 * count) as pool:
        callers = [pool.submit(keep_calling) for _ in range(count)]
        try:
            results = list(pool.map(lambda cell: jaxrnn.scan(cell, xs, backend="kernel"), cells * 2))
        finally:
            finished.set()
    for caller in callers:
        caller.result()
    assert_close(tuple(results), tuple(oracles.scan(cell, xs) for cell in cells * 2), 1e-4)


@soak_only
@pytest.mark.parametrize(
    "shares",
    [
        Division(parts=4, blocks=1, rows=2, capacity=8, workers=4, team=1),
        Division(parts=1, blocks=1, rows=8, capacity=64, workers=2, team=2),
        Division(parts=2, blocks=1, rows=4, capacity=64, workers=14, team=7),
        Division(parts=2, blocks=1, rows=4, capacity=64, workers=4, team=2, relays=True),
    ],
    ids=str,
)
def test_calls_that_compete_for_the_pool_give_the_same_bits(shares, monkeypatch):
    """Four devices for each of four callers, with a sum across the devices that blocks a thread until all have come."""
    monkeypatch.setattr(division, "divide", lambda *_: shares)
    cell, xs = jax.tree.map(lambda leaf: leaf / 8, drawn(jaxrnn.Elman.init, 96, 128)), normal(32, 20, 96)

    def gradient(backend):
        def run(cell, xs):
            return jaxrnn.scan(cell, xs, backend=backend)[1]

        mesh, rows = jax.sharding.Mesh(jax.devices(), "rows"), PartitionSpec("rows")
        sharded = jax.shard_map(run, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
        return jax.jit(jax.grad(lambda cell: total(sharded(cell, xs))))

    run = gradient("kernel")
    first = jax.device_get(run(cell))
    assert_close(first, gradient("reference")(cell), 1e-3)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: jax.device_get(run(cell)), range(300)):
            jax.tree.map(np.testing.assert_array_equal, results, first)


@soak_only
def test_spawned_processes_give_the_same_bits_as_their_parent():
    cell, batches = drawn(jaxrnn.GRU.init, 3, 5), normal(4, 6, 7, 3)
    run = functools.partial(jaxrnn.scan, cell, backend="kernel")
    expected = tuple(map(run, batches))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_close(tuple(pool.map(run, batches, timeout=PATIENCE)), expected, 0)
    assert_close(expected[0], oracles.scan(cell, batches[0]))
