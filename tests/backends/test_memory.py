"""The kernel takes little stack, and keeps no memory from call to call."""

import ctypes
import gc
import mmap
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_cells import SOAK
from support import drawn, normal

import jaxrnn
from jaxrnn.backends.cpu import division, maths
from jaxrnn.backends.cpu.builder import ADDRESS, FLOATS, INT, INT32
from jaxrnn.backends.cpu.division import Division


def frame_size(x):
    """The bytes of stack that the function being built takes, in every lane."""
    top = x.code.call("llvm.frameaddress.p0", INT32(0), result=ADDRESS).cast("ptrtoint", INT)
    bottom = x.code.call("llvm.stacksave.p0", result=ADDRESS).cast("ptrtoint", INT)
    return (top - bottom).cast("sitofp", FLOATS[4]).splat(x.type.count)


@pytest.mark.parametrize(("count", "width"), [(2, 2**18), *[(600, 64)] * SOAK])
def test_neither_a_wide_cell_nor_a_long_one_has_a_large_stack_frame(count, width, monkeypatch):
    monkeypatch.setitem(maths.FUNCTIONS, "ceil", frame_size)

    def step(_, state, x):
        h = state[0] + state[1]
        values = [h * (index + 2.0) for index in range(count)]  # all are needed twice, so all are kept
        for combine, order in (jnp.add, values), (jnp.multiply, values[::-1]):
            while len(order) > 1:
                order = [*order[2:], combine(*order[:2])]
            x = x + order[0]
        return (x, jnp.ceil(h)), ()

    cell = jaxrnn.as_cell(step, (), lambda _: (jnp.zeros(width),) * 2)
    (_, size), _ = jaxrnn.scan(cell, np.zeros((1, width), np.float32), backend="kernel")
    assert 0 < np.asarray(size)[0] < 2048 + 256 * count


def resident_bytes():
    gc.collect()
    trim = sys.platform == "linux" and getattr(ctypes.CDLL(None), "malloc_trim", None)
    if not trim:
        pytest.skip("this C library cannot give back the memory that is free")
    trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_calls_leave_memory_flat(monkeypatch):
    monkeypatch.setattr(
        division, "divide", lambda *_: Division(parts=2, blocks=1, rows=1, capacity=1, workers=2, team=1)
    )
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x, ()), (), lambda _: 0.0, input_rank=0)
    xs, count = np.ones((2, 1), np.float32), 10**6 if SOAK else 20_000

    @jax.jit
    def run(count):
        return jax.lax.fori_loop(
            0, count, lambda _, h: jaxrnn.scan(cell, xs, state=h, backend="kernel")[0], 0 * xs[:, 0]
        )

    run(count // 10).block_until_ready()
    before = resident_bytes()
    np.testing.assert_array_equal(run(count), count)
    assert resident_bytes() - before < 2**21  # a call that kept its job would add over 500 bytes


@pytest.mark.skipif(not SOAK, reason="`make soak` runs it")
def test_a_thousand_shapes_keep_little_memory():
    """New batches and lengths share a kernel. Each new width has its own, whose code is kept."""

    def run(widths):
        for width in widths:
            cell = drawn(jaxrnn.Elman.init, 3, width)
            for batch, steps in np.ndindex(2, 10):
                jaxrnn.scan(cell, normal(4 + batch, 2 + steps, 3), backend="kernel")[0].block_until_ready()
            jax.clear_caches()
        return resident_bytes()

    before = run(range(201, 203))
    growth = run(range(203, 253)) - before
    assert growth < 8 * 2**20
