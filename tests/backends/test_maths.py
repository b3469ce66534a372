"""The kernel's vector functions against wider arithmetic, over the whole range of each type."""

import dataclasses
import itertools
import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from random_cells import SOAK

import jaxrnn
from jaxrnn.backends.cpu import target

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


def limit(name):
    """Without a fused multiply-add, tanh loses one place more."""
    is_unfused = platform.machine() == "x86_64" and "+fma" not in target.host().features.split(",")
    return FUNCTIONS[name][2] + (name == "tanh" and is_unfused)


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
    function, exact, _ = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        x = samples(dtype)
        actual, wide = on_the_kernel(function, x), exact(x.astype(np.longdouble))
        rounded, tiny = wide.astype(dtype), np.finfo(dtype).tiny
        regular = np.isfinite(rounded) & (np.abs(rounded) >= 2 * tiny)
        assert (np.abs(actual - wide) / np.spacing(np.abs(rounded)))[regular].max() <= limit(name)
        np.testing.assert_allclose(actual[~regular], rounded[~regular], rtol=0, atol=2 * tiny)
        np.testing.assert_array_equal(np.signbit(actual[rounded == 0]), np.signbit(rounded[rounded == 0]))


def sweep(name, stride):
    """The greatest error in units of the last place, and the greatest size, over every `stride`th float32."""
    function, tiny, block = FUNCTIONS[name][0], np.finfo(np.float32).tiny, (64, 1024)
    cell = jaxrnn.as_cell(lambda _, state, x: (function(state), ()), (), lambda _: jnp.zeros(block[1], np.float32))
    offsets = np.arange(np.prod(block), dtype=np.uint32).reshape(block)

    def body(index, worst):
        bits = (offsets + index.astype(np.uint32) * offsets.size) * stride
        x = lax.bitcast_convert_type(bits, np.float32)
        actual = jaxrnn.scan(cell, x[:, :1, None], state=x, backend="kernel")[0]
        wide = function(x.astype(np.float64))  # XLA's own, which shares no code with the kernel
        rounded = wide.astype(np.float32)
        power = lax.bitcast_convert_type(lax.bitcast_convert_type(wide, np.int64) & (2047 << 52), np.float64)
        unit = jnp.where(power < 2 * float(tiny), float(tiny), power * 2.0**-23)  # less may be flushed to zero
        error = jnp.abs(actual.astype(np.float64) - wide) / unit
        error = jnp.where((actual == rounded) & (jnp.abs(wide) > 1e38) | jnp.isnan(actual) & jnp.isnan(wide), 0, error)
        return jnp.maximum(worst[0], error), jnp.fmax(worst[1], jnp.abs(actual))

    start = np.zeros(block), np.zeros(block, np.float32)
    worst = jax.jit(lambda: lax.fori_loop(0, -(-(2**32) // (stride * offsets.size)), body, start))()
    return [np.max(np.asarray(array)) for array in worst]


@pytest.mark.float64
@pytest.mark.parametrize(("name", "is_oldest_x86"), [*itertools.product(FUNCTIONS, [False, True])] * SOAK)
def test_every_float32_and_every_61st_on_the_oldest_x86(name, is_oldest_x86, monkeypatch):
    if is_oldest_x86:
        if platform.machine() != "x86_64":
            pytest.skip("the processor named is x86")
        processor = dataclasses.replace(target.host(), cpu="x86-64", features="", vector_bytes=16, registers=16)
        monkeypatch.setattr(target, "host", lambda: processor)
    error, size = sweep(name, 61 if is_oldest_x86 else 1)
    assert error <= limit(name)
    assert size == 1 or name not in ("tanh", "logistic")


@pytest.mark.parametrize("narrow", [jnp.float16, jnp.bfloat16])
def test_rounding_to_half_precision_is_exact(narrow):
    with np.errstate(all="ignore"):
        x = samples(np.float32)
        x = np.concatenate([x, (x.view(np.uint32) & 0xFFFFF000).view(np.float32)])  # many ties
        actual = on_the_kernel(lambda x: x.astype(narrow).astype(np.float32), x)
        np.testing.assert_array_equal(actual, x.astype(narrow).astype(np.float32))


SPECIAL = np.float32(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 3, 20, -20, 88.7, -87.3, 89, -104, 3e38, -3e38]
)
UNARY = "sqrt sin cos tan asin acos atan sinh cosh asinh acosh atanh erf erfc cbrt exp2 neg abs floor ceil sign round"
BINARY = "add sub mul div rem pow atan2"


def assert_same(actual, expected, name):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, err_msg=name)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual)[is_number], np.signbit(expected)[is_number], name)


def test_infinities_nan_signed_zeros_and_saturation_are_as_in_xla():
    names = [*FUNCTIONS, *(UNARY.split() + BINARY.split()) * SOAK]
    first, second = (grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL))

    def step(_, state, x):
        return {
            name: getattr(lax, name)(*(value, x)[: 1 + (name in BINARY.split())]) for name, value in state.items()
        }, ()

    cell = jaxrnn.as_cell(step, (), lambda _: dict.fromkeys(names, first))
    actual, expected = (jaxrnn.scan(cell, second[None], backend=name)[0] for name in ("kernel", "reference"))
    for name in names:
        assert_same(np.asarray(actual[name]), np.asarray(expected[name]), name)


def test_a_denormal_counts_as_zero_even_where_its_bits_are_read():
    x = np.float32([1e-40, -1e-40])
    assert_same(on_the_kernel(lax.log, x), [-np.inf, -np.inf], "log")
    assert_same(on_the_kernel(lax.cbrt, x), [0.0, -0.0], "cbrt")


def test_negative_zero_is_less_than_zero():
    for function, expected in (lax.max, 0.0), (lax.min, -0.0):
        assert_same(on_the_kernel(lambda x, f=function: f(x, -x), np.float32([0.0, -0.0])), [expected] * 2, "zeros")


def test_maxima_and_minima_keep_nan():
    x = np.float32([np.nan, -2, 2])
    for function in lambda x: lax.max(x, 1.0), lambda x: lax.min(1.0, x), lambda x: x + x.max(), lax.sign:
        np.testing.assert_array_equal(on_the_kernel(function, x), function(x))
