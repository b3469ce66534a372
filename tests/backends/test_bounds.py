"""The kernel stays within its buffers, however odd, empty or large they are."""

import dataclasses
import itertools
import mmap
import signal
import subprocess
import sys
from pathlib import Path

import catalog
import guard_pages
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import random_cells
from random_cells import SOAK
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn.backends.cpu import division, target
from jaxrnn.backends.cpu.division import Division

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it maps and protects memory as Linux does")
soak_only = pytest.mark.skipif(not SOAK, reason="`make soak` runs it")

BATCH, STEPS, INPUTS, WIDTH = 7, 9, 35, 83  # wide enough for a team to share each kind of matmul
LENGTHS = np.int32([9, 0, 4, 9, 1, 8, 9])
CELL = jax.tree.map(lambda leaf: leaf / 4, drawn(jaxrnn.Elman.init, INPUTS, WIDTH))
XS = normal(BATCH, STEPS, INPUTS)


@pytest.fixture
def guarded(monkeypatch):
    calls = guard_pages.install(monkeypatch)
    yield
    assert calls


def gradient(backend, **options):
    """Compiled anew, so that it sees what a test has patched."""

    def loss(cell, xs):
        results = jaxrnn.scan(cell, xs, backend=backend, **options)
        return total(results), results

    return jax.grad(loss, (0, 1), has_aux=True, allow_int=True)


def assert_agrees(cell, xs, **options):
    actual, expected = (jax.jit(gradient(name, **options))(cell, xs) for name in ("kernel", "reference"))
    assert_close(*(leaves_with_values(tree) for tree in (actual, expected)), 2e-4)


def leaves_with_values(tree):
    return tuple(leaf for leaf in jax.tree.leaves(tree) if leaf.dtype != jax.dtypes.float0)


DIVISIONS = {
    "rows": Division(parts=3, blocks=2, rows=2, capacity=5, workers=3, team=1),
    "team": Division(parts=1, blocks=1, rows=7, capacity=63, workers=3, team=3),
    "relay": Division(parts=1, blocks=1, rows=7, capacity=30, workers=2, team=2, relays=True),
}


def test_no_stray_access_in_any_division_of_a_vmap(guarded, monkeypatch):
    def run(backend):
        cells = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), CELL)
        return jax.jit(jax.vmap(gradient(backend, lengths=LENGTHS), (0, None)))(cells, XS)

    expected = run("reference")
    for shares in DIVISIONS.values():
        unused = [shares] * 2  # forward and backward
        monkeypatch.setattr(division, "divide", lambda *_, unused=unused: unused.pop())
        assert_close(run("kernel"), expected, 2e-4)
        assert not unused


@pytest.mark.parametrize(
    ("name", "time_major", "vector_bytes"), [*itertools.product(DIVISIONS, [False, True], [16, 32, 64])] * SOAK
)
def test_no_stray_access_in_any_layout_and_vector_width(name, time_major, vector_bytes, guarded, monkeypatch):
    processor = dataclasses.replace(target.host(), vector_bytes=vector_bytes, registers=32)
    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(division, "divide", lambda *_: DIVISIONS[name])
    cell = jax.tree.map(lambda leaf: leaf / 4, drawn(jaxrnn.GRU.init, INPUTS, WIDTH))
    xs = XS.swapaxes(0, 1) if time_major else XS
    assert_agrees(cell, xs, time_major=time_major, reverse=time_major, mask=None if time_major else XS[..., 0] < 1)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 9, 15, 17, 31, 33, 65] if SOAK else [3])
def test_no_stray_access_at_odd_widths(width, guarded):
    assert_agrees(drawn(jaxrnn.LSTM.init if SOAK else jaxrnn.Elman.init, width, width), normal(1, 3, width))


@soak_only
@pytest.mark.float64
def test_no_stray_access_in_float64(guarded):
    assert_agrees(*jax.tree.map(np.float64, (CELL, XS)), lengths=LENGTHS)


@pytest.mark.parametrize("name", [entry.name for entry in catalog.ENTRIES if entry.kernel] * SOAK)
def test_no_stray_access_in_any_layer(name, monkeypatch):
    guard_pages.install(monkeypatch)  # a layer with no state calls no kernel
    entry, rng = catalog.BY_NAME[name], np.random.default_rng(0)
    options = {"lengths": LENGTHS, "key": jax.random.key(0), "context": entry.context and entry.context(rng, BATCH)}
    assert_agrees(entry.layer, entry.inputs(rng, BATCH, STEPS), **options)


@pytest.mark.parametrize("seed", range(30 * SOAK))
def test_no_stray_access_in_a_random_cell(seed, monkeypatch):
    guard_pages.install(monkeypatch)
    rng = np.random.default_rng(seed)
    random_cells.compare(random_cells.draw_recipe(rng), rng)


def test_no_stray_access_whatever_the_lengths_and_the_bytes_of_the_mask(guarded):
    run = jax.jit(lambda lengths, mask: jaxrnn.scan(CELL, XS, lengths=lengths, mask=mask, backend="kernel"))
    mask, limits = XS[..., 0] < 1, np.iinfo(np.int32)
    assert_close(run(0 * LENGTHS, mask), oracles.scan(CELL, XS, lengths=0 * LENGTHS))
    state, _ = run(np.int32([limits.min, -1, STEPS + 1, limits.max, 2, 2, 2]), mask)
    np.testing.assert_array_equal(np.isnan(state).all(1), np.arange(BATCH) < 4)

    as_from_a_bitmap = (255 * mask.astype(np.uint8)).view(bool)
    results = jax.jit(lambda mask: jaxrnn.scan(CELL, XS, mask=mask, backend="kernel"))(as_from_a_bitmap)
    assert_close(results, oracles.scan(CELL, XS, mask=mask))


@soak_only
@pytest.mark.parametrize("empty", ["groups", "batch", "steps", "inputs", "width"])
def test_no_stray_access_at_zero_sizes(empty, monkeypatch):
    guard_pages.install(monkeypatch)
    sizes = {"groups": 2, "batch": 3, "steps": 4, "inputs": 5, "width": 6} | {empty: 0}
    groups, batch, steps, inputs, width = sizes.values()
    cells, xs = jaxrnn.Elman(normal(groups, inputs, width), normal(groups, width, width)), normal(batch, steps, inputs)
    actual, expected = (jax.jit(jax.vmap(gradient(name), (0, None)))(cells, xs) for name in ("auto", "reference"))
    assert_close(actual, expected, 2e-4)


PLANTED = {
    "a read past the end": "load = Pointer.load; Pointer.load = lambda self, lanes: load(self + 1, lanes)",
    "a write before the start": "store = Pointer.store; Pointer.store = lambda self, value: store(self + -1, value)",
    "a write to an operand": "load = Pointer.load; "
    "Pointer.load = lambda self, lanes: (self.store(load(self, lanes) + 1.0), load(self, lanes))[1]",
    "too little scratch": "schedule.table_size = lambda rows, capacity: rows + 3 * capacity - 1",
    "nothing": "",
}
PLANTING = """
import resource
import guard_pages, jaxrnn, numpy as np, pytest
from jaxrnn.backends.cpu import schedule
from jaxrnn.backends.cpu.builder import Pointer

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
guard_pages.install(pytest.MonkeyPatch())
{fault}
cell = jaxrnn.as_cell(lambda _, h, x: (h + x, h), (), lambda _: np.zeros(3, np.float32))
jaxrnn.scan(cell, np.ones((2, 3), np.float32), backend="kernel")[0].block_until_ready()
"""


@pytest.mark.parametrize("fault", PLANTED if SOAK else ["a read past the end"])
def test_the_guard_pages_catch(fault):
    folders = [str(Path(module.__file__).parents[depth]) for module, depth in ((guard_pages, 0), (jaxrnn, 1))]
    script = f"import sys; sys.path[:0] = {folders}" + PLANTING.format(fault=PLANTED[fault])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == (-signal.SIGSEGV if PLANTED[fault] else 0), done.stderr


def untouched_zeros(*shape):
    """Takes no memory until it is written, and is aligned so that JAX need not copy it."""
    pages = mmap.mmap(-1, 4 * np.prod(shape), flags=mmap.MAP_PRIVATE)
    return np.frombuffer(pages, np.float32).reshape(shape)


@soak_only
@pytest.mark.parametrize("time_major", [False, True])
def test_inputs_past_two_to_the_31_elements(time_major):
    batch, steps, width = 2, 2**18 + 1, 2**12
    shape = (steps, batch) if time_major else (batch, steps)
    xs, mask = untouched_zeros(*shape, width), np.zeros(shape, bool)
    xs[-1, -1], mask[-1, -1] = np.arange(width), True
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x, ()), (), lambda _: jnp.zeros(width))
    state, _ = jaxrnn.scan(cell, jax.device_put(xs), mask=mask, time_major=time_major, backend="kernel")
    np.testing.assert_array_equal(state, np.outer([0, 1], np.arange(width)))


@soak_only
@pytest.mark.parametrize("time_major", [False, True])
def test_outputs_and_their_gradients_past_two_to_the_31_bytes(time_major):
    steps, width = 2**16 + 1, 2**12  # three rows of these take 3.2 GB
    lengths, rates = np.int32([steps, steps, steps - 1]), np.float32([1, 2, 3])
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x, h + x), (), lambda _: jnp.zeros(width), input_rank=0)

    def run(xs):
        return jaxrnn.scan(cell, xs.T if time_major else xs, lengths=lengths, time_major=time_major, backend="kernel")[
            1
        ]

    live = np.arange(steps) < lengths[:, None]
    sums = rates[:, None] * np.arange(1, steps + 1) * live
    ys, pull_back = jax.vjp(run, np.repeat(rates[:, None], steps, 1))
    for extreme in np.min, np.max:
        np.testing.assert_array_equal(extreme(np.asarray(ys), 2), sums.T if time_major else sums)
    expected = width * sums[:, ::-1].cumsum(1)[:, ::-1]
    np.testing.assert_allclose(pull_back(ys)[0], expected, rtol=1e-3)
