"""JAX's settings that change what a program means: they hold on the kernel as they do on the definition."""

import jax
import jax.numpy as jnp
import numpy as np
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


def test_debugging_overlooks_padding_and_scratch_under_jit(expected, debugging):
    assert_close(jax.jit(gradient())(CELL, PADDED), expected)


@pytest.mark.parametrize(("kind", "start"), [("nan", -1.0), ("inf", 0.0)])
def test_debugging_finds_what_the_kernel_makes(kind, start, debugging):
    cell = jaxrnn.as_cell(lambda _, h, x: (jnp.log(h * x), ()), (), lambda _: start, input_rank=0)
    with pytest.raises(FloatingPointError, match=rf"\({kind}\) encountered in log"):
        jax.block_until_ready(jaxrnn.scan(cell, np.ones(1, np.float32), backend="kernel"))


@pytest.mark.parametrize("backend", ["scan", "auto"])
def test_float64_inside_a_cell_whose_program_is_lowered_without_it(backend):
    def step(_, h, x):
        with jax.enable_x64():
            wide = h.astype(np.float64) + x.astype(np.float64)
            return (wide - h.astype(np.float64)).astype(np.float32), ()

    cell = jaxrnn.as_cell(step, (), lambda _: np.full(3, 1e9, np.float32))
    assert_close(jaxrnn.scan(cell, np.float32([[1e10] * 3, [1, 2, 3]]), backend=backend)[0], [1, 2, 3])


@pytest.mark.parametrize("precision", ["bfloat16", "highest"])
def test_a_matmul_precision_keeps_the_kernel_and_float32_as_on_any_cpu(precision, expected):
    with jax.default_matmul_precision(precision):
        assert_close(jax.jit(gradient())(CELL, XS), expected)
