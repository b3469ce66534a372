"""JAX's settings that change what a program means: they hold on the kernel as they do on the definition."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, drawn, normal, total

import jaxrnn

CELL, XS, LENGTHS = drawn(jaxrnn.Elman.init, 3, 5), normal(3, 4, 3), np.int32([4, 2, 0])
MASK = np.arange(4) < LENGTHS[:, None]
PADDED = np.where(MASK[..., None], XS, np.float32([np.nan, np.inf, -np.inf]))


def gradient(backend="kernel", **options):
    def loss(cell, xs):
        return total(jaxrnn.scan(cell, xs, lengths=LENGTHS, backend=backend, **options))

    return jax.value_and_grad(loss)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(gradient("reference"))(CELL, XS)


@pytest.fixture
def debugging():
    with jax.debug_nans(), jax.debug_infs():
        yield


@pytest.mark.parametrize("options", [{"time_major": True}, {"checkpoint": 2}], ids=str)
def test_debugging_overlooks_padding_among_the_values_that_a_gradient_saves(options, expected, debugging):
    xs = PADDED.swapaxes(0, 1) if "time_major" in options else PADDED
    assert_close(gradient(**options)(CELL, xs), expected)


def test_debugging_overlooks_padding_and_scratch_under_jit(expected, debugging):
    assert_close(jax.jit(gradient())(CELL, PADDED), expected)


def test_debugging_overlooks_the_padding_of_a_loss(debugging):
    assert_close(jax.value_and_grad(jaxrnn.l2_loss)(XS, jax.device_put(PADDED), mask=MASK), (0, 0 * XS))


def test_debugging_without_jit_finds_nothing_in_clean_data(debugging):
    with jax.disable_jit():
        results = jaxrnn.scan(CELL, XS, lengths=LENGTHS)
    assert_close(results, oracles.scan(CELL, XS, lengths=LENGTHS))


@pytest.mark.parametrize(("kind", "start"), [("nan", -1.0), ("inf", 0.0)])
def test_debugging_finds_what_the_kernel_makes(kind, start, debugging):
    cell = jaxrnn.as_cell(lambda _, h, x: (jnp.log(h * x), ()), (), lambda _: start, input_rank=0)
    with pytest.raises(FloatingPointError, match=rf"\({kind}\) encountered in log"):
        jax.block_until_ready(jaxrnn.scan(cell, np.ones(1, np.float32), backend="kernel"))


@pytest.mark.parametrize("backend", ["scan", "kernel"])
def test_float64_inside_a_cell_whose_program_is_lowered_without_it(backend):
    def step(_, h, x):
        with jax.enable_x64():
            wide = h.astype(np.float64) + x.astype(np.float64)
            return (wide - h.astype(np.float64)).astype(np.float32), ()

    cell = jaxrnn.as_cell(step, (), lambda _: np.full(3, 1e9, np.float32))
    assert_close(jaxrnn.scan(cell, np.float32([[1e10] * 3, [1, 2, 3]]), backend=backend)[0], [1, 2, 3])


@pytest.mark.parametrize("backend", ["scan", "kernel"])
def test_a_float64_scan_inside_a_float32_program(backend):
    def excess(xs):
        with jax.enable_x64():
            cell = jaxrnn.as_cell(lambda _, h, x: (h + x, ()), (), lambda _: np.float64(1e9), input_rank=0)
            return (jaxrnn.scan(cell, xs.astype(np.float64), lengths=2, backend=backend)[0] - 1e9).astype(np.float32)

    assert jax.jit(excess)(np.float32([1, 2, 4])) == 3


def test_a_matmul_algorithm_is_honoured():
    """1e8 + 1 - 1e8 is 1 only in float64."""
    cell = jaxrnn.as_cell(
        lambda w, h, x: (h @ w, ()), np.ones((3, 3), np.float32), lambda _: np.float32([1e8, 1, -1e8])
    )
    with jax.default_matmul_precision("F64_F64_F64"):
        assert_close(jaxrnn.scan(cell, XS[0, :1])[0], [1, 1, 1])
        assert "F64_F64_F64" in jaxrnn.explain(cell, XS).entries[0].reason


@pytest.mark.parametrize("precision", ["bfloat16", "highest", "F32_F32_F32"])
def test_a_matmul_precision_keeps_the_kernel_and_float32_as_on_any_cpu(precision, expected):
    with jax.default_matmul_precision(precision):
        assert_close(jax.jit(gradient())(CELL, XS), expected)
