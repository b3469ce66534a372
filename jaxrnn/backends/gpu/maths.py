"""JAX's elementwise primitives on float32 tiles, in the operations that Mosaic GPU has. A flag is 0 or 1."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

Tile = jax.Array


def _flag(test: Callable[..., Tile]) -> Callable[..., Tile]:
    return lambda x, *others: lax.select(test(x, *others), jnp.ones_like(x), jnp.zeros_like(x))


def _log1p(x: Tile) -> Tile:
    """Near zero, 1 + x would lose the digits of x, so this is the series of 2 artanh(x / (2 + x))."""
    ratio = x / (2.0 + x)
    series = jnp.full_like(x, 2.0 / 9)
    for odd in 7, 5, 3, 1:
        series = series * (ratio * ratio) + 2.0 / odd
    return jnp.where(abs(x) < 0.25, ratio * series, lax.log(1.0 + x))


def _expm1(x: Tile) -> Tile:
    """Near zero, exp(x) - 1 would cancel, and the tangent of half of x does not."""
    half = lax.tanh(0.5 * x)
    return jnp.where(abs(x) < 0.5, 2.0 * half / (1.0 - half), lax.exp(x) - 1.0)


def _integer_power(x: Tile, n: int) -> Tile:
    if n < 0:
        return 1.0 / _integer_power(x, -n)
    return lax.integer_pow(x, n) if n > 1 else x if n else jnp.ones_like(x)


NATIVE = ("add", "sub", "mul", "div", "max", "min", "abs", "square", "sqrt", "rsqrt", "clamp")
NATIVE_FUNCTIONS = ("exp", "exp2", "log", "tanh", "logistic", "sin", "cos", "erf")
FUNCTIONS: dict[str, Callable[..., Tile]] = {
    **{name: getattr(lax, name) for name in (*NATIVE, *NATIVE_FUNCTIONS)},
    **{name: _flag(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "add_any": lax.add,
    "neg": lambda x: -1.0 * x,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "sign": lambda x: jnp.where(abs(x) > 0.0, _flag(operator.gt)(x, 0.0) * 2.0 - 1.0, x),
    "fma": lambda x, y, z: x * y + z,
    "log2": lambda x: lax.log(x) * (1 / math.log(2)),
    "log1p": _log1p,
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "is_finite": _flag(lambda x: abs(x) < jnp.inf),
    "and": lax.mul,
    "or": lax.max,
    "xor": _flag(operator.ne),
    "not": lambda x: 1.0 - x,
    "select_n": lambda flag, *cases: lax.select(flag != 0.0, cases[-1], cases[0]),
    "convert_element_type": lambda x: x,
}


def function(equation: JaxprEqn) -> Callable[..., Tile]:
    """What `equation` does to one tile of each operand, before `narrowed`."""
    name = equation.primitive.name
    return functools.partial(_integer_power, n=equation.params["y"]) if name == "integer_pow" else FUNCTIONS[name]


def narrowed(tile: Tile, dtype: Any) -> Tile:
    """The nearest values that `dtype` holds."""
    return _flag(operator.ne)(tile, 0.0) if dtype.kind == "b" else tile.astype(dtype).astype(jnp.float32)
