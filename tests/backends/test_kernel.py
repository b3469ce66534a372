"""The kernel on other processors, on every way of dividing the work, and against XLA's header."""

import ctypes
import dataclasses
import os
import platform
import shutil
import subprocess
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from processors.x86 import PROCESSORS
from support import assert_close, drawn, normal, total

import jaxrnn
from jaxrnn.backends import cpu
from jaxrnn.backends.cpu import division, engine, ffi, target
from jaxrnn.backends.cpu.division import Division
from jaxrnn.backends.cpu.program import Matmul

BATCH, STEPS, INPUTS, WIDTH = 23, 9, 300, 157  # several depth blocks, bands, row tiles and a partial panel
LENGTHS = np.random.default_rng(0).integers(0, STEPS + 1, BATCH)
CELL = jax.tree.map(lambda leaf: leaf / 8, drawn(jaxrnn.GRU.init, INPUTS, WIDTH))
XS = normal(BATCH, STEPS, INPUTS)


def gradient(backend):
    """Compiled anew, so that it sees what a test has patched."""

    def loss(cell, xs):
        results = jaxrnn.scan(cell, xs, lengths=LENGTHS, backend=backend)
        return total(jax.tree.map(lambda leaf: leaf.astype(float), results)), results

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@pytest.fixture(scope="module")
def expected():
    gradients, results = gradient("reference")(CELL, XS)
    assert_close(results, oracles.scan(CELL, XS, lengths=LENGTHS))
    return gradients, results


@pytest.mark.parametrize(
    "shares",
    [
        Division(parts=1, blocks=1, rows=23, capacity=23, workers=1, team=1),
        Division(parts=3, blocks=2, rows=4, capacity=10, workers=2, team=1),
        Division(parts=23, blocks=1, rows=1, capacity=9, workers=64, team=1),
        Division(parts=1, blocks=1, rows=23, capacity=207, workers=2, team=2),
        Division(parts=2, blocks=3, rows=4, capacity=30, workers=4, team=2, relays=True),
        Division(parts=1, blocks=1, rows=23, capacity=207, workers=2, team=2, relays=True),
        Division(parts=2, blocks=1, rows=12, capacity=48, workers=32, team=16),
    ],
    ids=str,
)
def test_any_division_gives_the_same_bits_every_time(shares, expected, monkeypatch):
    calls = []
    monkeypatch.setattr(division, "divide", lambda *_: calls.append(shares) or shares)
    run = gradient("kernel")
    first = run(CELL, XS)
    assert calls
    assert_close(first, expected, 1e-4)
    for _ in range(5):
        assert_close(run(CELL, XS), first, 0)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the processors named are x86")
@pytest.mark.parametrize("name", ["sse2", "narrow", "avx2", "avx512"])
def test_other_vector_widths(name, expected, monkeypatch):
    """`tests/processors` runs more of the tests in this way."""
    processor = dataclasses.replace(target.host(), **PROCESSORS[name])
    built, register = [], engine.register
    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(engine, "register", lambda program, used: built.append(used) or register(program, used))
    assert_close(gradient("kernel")(CELL, XS), expected, 1e-4)
    assert built == [processor] * 2


def test_the_selection_for_other_processors_names_tests_that_exist():
    root = Path(__file__).parents[2]
    for line in (root / "tests/processors/selection.txt").read_text().split():
        path, _, name = line.partition("::")
        assert f"def {name or 'test_'}" in (root / path).read_text(), line


def test_a_tiny_recurrence_is_inlined_and_right(monkeypatch):
    programs, register = [], engine.register
    monkeypatch.setattr(engine, "register", lambda program, used: programs.append(program) or register(program, used))
    cell, xs = drawn(jaxrnn.LSTM.init, 3, 5), normal(1, 40, 3)
    assert_close(
        jax.jit(lambda: jaxrnn.scan(cell, xs, reverse=True, backend="kernel"))(), oracles.scan(cell, xs, reverse=True)
    )
    assert not any(isinstance(item, Matmul) for item in programs[0].during)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [pytest.param("float64", 1e-12, marks=pytest.mark.float64), ("float16", 4e-3)]
)
def test_other_types(dtype, tolerance):
    cell, xs = jax.tree.map(lambda leaf: (leaf / 2).astype(dtype), (drawn(jaxrnn.GRU.init, 9, 37), XS[..., :9]))
    (gradients, _), results = gradient("kernel")(cell, xs)
    assert_close(results, oracles.scan(cell, xs, lengths=LENGTHS), tolerance)
    assert_close(gradients, gradient("reference")(cell, xs)[0][0], 10 * tolerance)


@pytest.mark.parametrize("cores", [1, 2, 16, 64])
def test_the_cost_model_covers_the_batch_and_uses_the_cores(cores, monkeypatch):
    chosen, divide = [], division.divide
    monkeypatch.setattr(target, "cores", lambda: cores)
    monkeypatch.setattr(division, "divide", lambda *args: chosen.append(divide(*args)) or chosen[-1])
    cell = jax.eval_shape(lambda: jaxrnn.LSTM.init(jax.random.key(0), 1024, 1024))
    for batch in 1, 5, 1000:
        jax.jit(jaxrnn.scan).lower(cell, jax.ShapeDtypeStruct((batch, 100 + cores, 1024), np.float32))
        shares = chosen.pop()
        assert shares.parts * shares.blocks * shares.rows >= batch
        assert shares.capacity >= shares.rows
        assert cores / 2 <= shares.workers <= cores


def test_an_untested_platform_gets_the_kernel_only_on_request(monkeypatch):
    monkeypatch.setattr(cpu, "TESTED_PLATFORMS", set())
    (entry,) = jaxrnn.explain(CELL, XS).entries
    assert entry.backend == "scan"
    assert "not been tested" in entry.reason
    assert jaxrnn.explain(CELL, XS, backend="kernel").entries[0].backend == "kernel"


def test_an_xla_that_rejects_the_interface_still_runs_the_layer(monkeypatch):
    processor = dataclasses.replace(target.host(), registers=9)  # of its own, so that its runtime is built anew
    monkeypatch.setattr(target, "host", lambda: processor)
    monkeypatch.setattr(ffi, "API_VERSION", (99, 0))
    cell, xs = drawn(jaxrnn.Elman.init, 3, 5), normal(2, 4, 3)
    assert "API version (99.0) is incompatible" in jaxrnn.explain(cell, xs).entries[0].reason
    assert_close(jax.jit(lambda: jaxrnn.scan(cell, xs))(), oracles.scan(cell, xs))


def test_windows_never_gets_the_kernel(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    with pytest.raises(ValueError, match="need a POSIX system"):
        jax.jit(lambda xs: jaxrnn.scan(CELL, xs, backend="kernel")).lower(XS[:1, :2])


@pytest.mark.parametrize(
    ("variables", "quota", "cores"),
    [
        ({}, "max 100000", 8),
        ({}, "150000 100000", 2),
        ({"NPROC": "3"}, "", 3),
        ({"NPROC": "3", "PJRT_NPROC": "0"}, "", 1),
    ],
)
def test_threads_are_limited_by_the_pool_and_by_a_containers_quota(variables, quota, cores, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(target, "QUOTA", tmp_path / "quota")
    target.QUOTA.write_text(quota)
    assert target.cores() == cores


C_NAMES = {
    ffi.Version: "Api_Version",
    ffi.Metadata: "Metadata",
    ffi.MetadataExtension: "Metadata_Extension",
    ffi.Buffer: "Buffer",
    ffi.Buffers: "Args",
    ffi.CallFrame: "CallFrame",
    ffi.ScheduleArgs: "ThreadPool_Schedule_Args",
    ffi.DestroyArgs: "Error_Destroy_Args",
}


@pytest.mark.skipif(not shutil.which("cc"), reason="reading the header needs a C compiler")
def test_the_structures_match_the_header_that_jaxlib_ships():
    def c_field(structure, name):
        is_inherited = structure is ffi.MetadataExtension and name != "metadata"
        return f"extension_base.{name}" if is_inherited else {"items": "args"}.get(name, name)

    offsets = [(C_NAMES[s], c_field(s, name), getattr(s, name).offset) for s in C_NAMES for name, _ in s._fields_]
    offsets += [
        ("Rets", "rets", ffi.Buffers.items.offset),
        ("Rets", "size", ffi.Buffers.size.offset),
        ("Api", "XLA_FFI_ThreadPool_Schedule", ffi.Api.schedule.offset),
        ("Api", "XLA_FFI_Error_Destroy", ffi.Api.error_destroy.offset),
    ]
    claims = [f"offsetof(XLA_FFI_{structure}, {field}) == {offset}" for structure, field, offset in offsets]
    claims += [
        f"sizeof(XLA_FFI_{C_NAMES[s]}) == {ctypes.sizeof(s)}" for s in (ffi.Version, ffi.ScheduleArgs, ffi.DestroyArgs)
    ]
    claims += [f"XLA_FFI_Extension_Metadata == {ffi.METADATA_EXTENSION}", f"XLA_FFI_API_MAJOR == {ffi.API_VERSION[0]}"]
    claims += [f"XLA_FFI_API_MINOR >= {ffi.API_VERSION[1]}"]
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    source = "\n".join([header, *(f'_Static_assert({c}, "{c}");' for c in claims)])
    compiled = subprocess.run(["cc", "-fsyntax-only", "-x", "c", "-"], input=source, text=True, capture_output=True)
    assert compiled.returncode == 0, compiled.stderr


def test_matrices_for_each_gate_and_derived_ones_become_one_matmul_inside_the_kernel():
    def step(weights, h, x):
        a, b, c, d = weights
        h = jax.nn.sigmoid(x @ a + h @ b) * jax.numpy.tanh(x @ (2 * c) + h @ d)
        return h, h

    cell = jaxrnn.as_cell(step, tuple(normal(4, 8, 8) / 3), lambda _: np.zeros(8, np.float32))
    xs = normal(2, 5, 8)
    run = jax.jit(jax.value_and_grad(lambda cell, name: total(jaxrnn.scan(cell, xs, backend=name))), static_argnums=1)
    assert_close(run(cell, "kernel"), run(cell, "reference"))
    assert "dot_general" not in run.lower(cell, "kernel").as_text()
    assert jax.jit(lambda: jaxrnn.scan(cell, xs, backend="scan")).lower().as_text().count("dot_general") == 2


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch", [1, 4])
def test_neither_layout_is_copied(batch, time_major):
    xs = jax.ShapeDtypeStruct((100_000, batch, 8) if time_major else (batch, 100_000, 8), np.float32)
    run = jax.jit(lambda cell, xs: jaxrnn.scan(cell, xs, time_major=time_major))
    compiled = run.lower(drawn(jaxrnn.GRU.init, 8, 8), xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < xs.size
