"""The kernel's vector functions against wider arithmetic, over the whole range of each type."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from random_cells import SOAK

import jaxrnn

# Each with its greatest error in units of the last place.
FUNCTIONS = {
    "exp": (lax.exp, np.exp, 2),
    "expm1": (lax.expm1, np.expm1, 3),
    "log": (lax.log, np.log, 2),
    "log1p": (lax.log1p, np.log1p, 3),
    "tanh": (lax.tanh, np.tanh, 4),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x)), 4),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x), 2),
}


def on_the_kernel(function, values):
    """`function(values)`, computed from the state so that it cannot leave the loop."""
    cell = jaxrnn.as_cell(lambda _, state, x: (function(state), ()), (), lambda _: jnp.zeros(64, values.dtype))
    rows = np.resize(values, (-(-len(values) // 64), 64))
    state, _ = jaxrnn.scan(cell, np.zeros((len(rows), 1, 1), values.dtype), state=rows, backend="kernel")
    return np.asarray(state).ravel()[: len(values)]


def samples(dtype):
    rng, count, info = np.random.default_rng(0), 2**24 if SOAK else 2**16, np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, info.max, -info.max, info.tiny]
    usual = rng.uniform(-1, 1, (4, count // 4)) * [[1], [4], [20], [1.1 * np.log(info.max)]]
    is_normal = np.isfinite(anywhere) & (np.abs(anywhere) >= info.tiny)  # XLA flushes the others to zero
    return np.concatenate([anywhere[is_normal], np.array(special, dtype), usual.ravel().astype(dtype)])


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.float64)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(name, dtype):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("this platform has no wider type to compare with")
    function, exact, limit = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        x = samples(dtype)
        actual, wide = on_the_kernel(function, x), exact(x.astype(np.longdouble))
        rounded, tiny = wide.astype(dtype), np.finfo(dtype).tiny
        regular = np.isfinite(rounded) & (np.abs(rounded) >= 2 * tiny)
        assert (np.abs(actual - wide) / np.spacing(np.abs(rounded)))[regular].max() <= limit
        np.testing.assert_allclose(actual[~regular], rounded[~regular], rtol=0, atol=2 * tiny)
        np.testing.assert_array_equal(np.signbit(actual[rounded == 0]), np.signbit(rounded[rounded == 0]))


@pytest.mark.parametrize("narrow", [jnp.float16, jnp.bfloat16])
def test_rounding_to_half_precision_is_exact(narrow):
    with np.errstate(all="ignore"):
        x = samples(np.float32)
        x = np.concatenate([x, (x.view(np.uint32) & 0xFFFFF000).view(np.float32)])  # many ties
        actual = on_the_kernel(lambda x: x.astype(narrow).astype(np.float32), x)
        np.testing.assert_array_equal(actual, x.astype(narrow).astype(np.float32))


def test_maxima_and_minima_keep_nan():
    x = np.float32([np.nan, -2, 2])
    for function in lambda x: lax.max(x, 1.0), lambda x: lax.min(1.0, x), lambda x: x + x.max(), lax.sign:
        np.testing.assert_array_equal(on_the_kernel(function, x), function(x))
