"""JAX's matmul precisions on tensor cores, which take 16-bit floats or TF32 and add in float32."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxrnn.backends.gpu.program import Passes, Unsupported

DROPPED_BITS = 13  # of a float32's mantissa, in a TF32
LARGEST = 3.4e38  # which rounds to a finite TF32


def _cleared(x: jax.Array, count: int, added: int = 0) -> jax.Array:
    """`x` with zeros for its last `count` bits, after `added` is added to its bits."""
    bits = lax.bitcast_convert_type(x, jnp.int32) + jnp.int32(added)
    return lax.bitcast_convert_type(bits & jnp.int32(-1 << count), jnp.float32)


def _to_tf32(x: jax.Array) -> jax.Array:
    """Rounds to nearest, where a tensor core would cut the bits off. A carry must not overflow, or clear a NaN."""
    return jnp.where(abs(x) < LARGEST, _cleared(x, DROPPED_BITS, 1 << (DROPPED_BITS - 1)), x)


def _terms(x: jax.Array, order: tuple[str, ...]) -> tuple[jax.Array, ...]:
    """An infinity is in the "high" term alone, since its product with another factor's "low" could be NaN."""
    high = _to_tf32(x)
    is_finite, zeros = abs(high) < jnp.inf, jnp.zeros_like(x)
    terms = {
        "high": lambda: high,
        "finite": lambda: jnp.where(is_finite, high, zeros),
        "low": lambda: jnp.where(is_finite, _to_tf32(x - high), zeros),
    }
    return tuple(terms[name]() for name in order)


def _thirds(x: jax.Array) -> tuple[jax.Array, ...]:
    """Three bfloat16 terms, which between them have all of a float32's bits."""
    terms = []
    for _ in range(3):
        is_finite = abs(x) < jnp.inf
        leading = jnp.where(is_finite, _cleared(x, 16), x)
        terms.append(leading.astype(jnp.bfloat16))
        x = jnp.where(is_finite, x - leading, jnp.zeros_like(x))
    return tuple(terms)


def _tf32(weight: tuple[str, ...], vector: tuple[str, ...]) -> Passes:
    return Passes(jnp.float32, len(vector), *(functools.partial(_terms, order=order) for order in (weight, vector)))


def _narrow(dtype: Any) -> Passes:
    return Passes(dtype, 1, lambda x: (x.astype(dtype),), lambda x: (x.astype(dtype),))


TF32 = _tf32(("high",), ("high",))
TF32_THRICE = _tf32(("high", "finite", "low"), ("high", "low", "finite"))  # 22 of a float32's 24 bits
SUM = Passes(jnp.bfloat16, 3, lambda ones: (ones,) * 3, _thirds)
NARROW = {"bfloat16": _narrow(jnp.bfloat16), "float16": _narrow(jnp.float16)}
PRESETS = {
    "BF16_BF16_F32": NARROW["bfloat16"],
    "F16_F16_F32": NARROW["float16"],
    "TF32_TF32_F32": TF32,
    "TF32_TF32_F32_X3": TF32_THRICE,
    "F32_F32_F32": TF32_THRICE,
}


def passes(dot: JaxprEqn) -> Passes:
    """As in XLA on a GPU, a float32 matmul is TF32 unless the precision is the highest."""
    precision = dot.params["precision"]
    if isinstance(precision, lax.DotAlgorithmPreset | lax.DotAlgorithm):
        if (name := getattr(precision, "name", precision)) in PRESETS:
            return PRESETS[name]
        if name != "DEFAULT":
            raise Unsupported(f"has no matmul of precision {name}; it has {', '.join(PRESETS)}")
    left, right = (atom.aval.dtype.name for atom in dot.invars)
    if left == right and left in NARROW:
        return NARROW[left]
    return TF32_THRICE if isinstance(precision, tuple) and lax.Precision.HIGHEST in precision else TF32
