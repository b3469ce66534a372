"""The elementwise functions on vectors of float32 or float64, accurate to a few units in the last place.

Only the functions here fuse a multiply with an add. A cell's own arithmetic is never fused, so an
expression has the same bits wherever it is computed, which the derivative of a maximum relies on.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from jaxrnn.backends.cpu.builder import FLOATS, Value, scalar_type


class Format(NamedTuple):
    bits: ir.IntType
    mantissa: int
    bias: int
    exp_terms: int  # of the series in `_exp_parts`
    coth_terms: int  # of the series in `_exp_ratio`
    log_terms: int  # of the series in `log`, for |s| <= 0.172

    @property
    def tiny(self) -> float:
        """The least normal number. Arithmetic takes smaller ones for zero, so code that reads bits must do so too."""
        return 2.0 ** (1 - self.bias)


FORMATS = {
    FLOATS[4]: Format(ir.IntType(32), 23, 127, exp_terms=5, coth_terms=2, log_terms=4),
    FLOATS[8]: Format(ir.IntType(64), 52, 1023, exp_terms=11, coth_terms=5, log_terms=10),
}
LN2 = math.log(2)
LN2_HIGH, LN2_LOW = 355 / 512, -2.1219444005469058277e-4  # the high part times an exponent is exact

# The Taylor series of (exp(r) - 1 - r) / r^2 in r, and of (r coth(r) - 1) / r^2 in r^2.
EXP_SERIES = tuple(1 / math.factorial(k + 2) for k in range(16))
COTH_SERIES = 1 / 3, -1 / 45, 2 / 945, -1 / 4725, 2 / 93555, -1382 / 638512875, 4 / 18243225


def _format(x: Value) -> Format:
    return FORMATS[scalar_type(x.type)]


def _bits(x: Value) -> Value:
    return x.cast("bitcast", _format(x).bits)


def _from_bits(bits: Value, like: Value) -> Value:
    return bits.cast("bitcast", scalar_type(like.type))


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    total = x.code.value(coefficients[-1], x.type)
    for coefficient in reversed(coefficients[:-1]):
        total = x.code.fma(total, x, coefficient)
    return total


@functools.cache
def _economised(series: tuple[float, ...], low: float, high: float, terms: int) -> tuple[float, ...]:
    """The polynomial of few `terms` that is nearly the best for a Taylor `series` on an interval."""
    shortened = np.polynomial.Polynomial(series).convert([low, high], np.polynomial.Chebyshev).truncate(terms)
    return tuple(np.asarray(shortened.convert(kind=np.polynomial.Polynomial).coef, float).tolist())


def _reduced(x: Value, rate: float) -> tuple[Value, Value]:
    """With rate x = n ln(2) + rate r for the nearest integer n: r, and bits whose lowest are n + bias."""
    code, form = x.code, _format(x)
    shifter = 1.5 * 2**form.mantissa + form.bias  # adding it rounds to an integer
    shifted = code.fma(x, rate / LN2, shifter)
    n = shifted - shifter
    return code.fma(n, -LN2_LOW / rate, code.fma(n, -LN2_HIGH / rate, x)), _bits(shifted)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """With exp(x) = 2^n (1 + fraction): the fraction, and the bits of `_reduced`."""
    r, bits = _reduced(x, 1.0)
    # Terms are taken in pairs, which halves the chain of dependent operations.
    terms, square = _economised(EXP_SERIES, -LN2 / 2, LN2 / 2, _format(x).exp_terms), r * r
    pairs = [_polynomial(r, terms[index : index + 2]) for index in range(0, len(terms), 2)]
    return x.code.fma(_polynomial(square, pairs), square, r), bits


def _exp_ratio(x: Value, rate: float) -> tuple[Value, Value, Value]:
    """With exp(rate x) = scale (even + r) / (even - r): these three. `even` is r coth(rate r / 2).

    Its series is far shorter than that of exp, and a function that divides anyway gets this division for nothing.
    """
    r, bits = _reduced(x, rate)
    terms = 1.0, *_economised(COTH_SERIES, 0, (LN2 / 4) ** 2, _format(x).coth_terms)
    even = _polynomial(r * r, [term * (rate / 2) ** (2 * k - 1) for k, term in enumerate(terms)])
    return _power_of_two(bits, x), even, r


def _power_of_two(exponent: Value, like: Value) -> Value:
    return _from_bits(exponent << _format(like).mantissa, like)


def exp(x: Value) -> Value:
    form = _format(x)
    limit = (form.bias + 3) * LN2
    fraction, bits = _exp_parts(x.at_most(limit).at_least(-limit))
    # 2^n in two factors, since n itself may be just past the exponents that exist.
    twice = (bits + form.bias) & (4 * form.bias + 3)
    half = _power_of_two(twice >> 1, x)
    return x.code.fma(fraction, half, half) * _power_of_two(twice - (twice >> 1), x)


def expm1(x: Value) -> Value:
    fraction, bits = _exp_parts(x.at_least(-40.0))
    scale = _power_of_two(bits, x)
    return (x > 40.0).choose(exp(x), x.code.intrinsic("copysign", x.code.fma(fraction, scale, scale - 1.0), x))


def tanh(x: Value) -> Value:
    code = x.code
    scale, even, r = _exp_ratio(code.intrinsic("fabs", x).at_most(20.0), 2.0)
    less, more = scale - 1.0, scale + 1.0
    return code.intrinsic("copysign", code.fma(less, even, more * r) / code.fma(more, even, less * r), x)


def logistic(x: Value) -> Value:
    # At the lower limit the scale is infinite, which gives the 0 that a result below the normal numbers flushes to.
    scale, even, r = _exp_ratio(x.at_least(-(_format(x).bias + 1) * LN2).at_most(40.0), -1.0)
    below = even - r
    return below / x.code.fma(even + r, scale, below)


def log(x: Value) -> Value:
    code, form = x.code, _format(x)
    exponent = (_bits(x) - _bits(code.value(math.sqrt(0.5), x.type))) >> form.mantissa
    f = _from_bits(_bits(x) - (exponent << form.mantissa), x) - 1.0  # x = 2^exponent (1 + f)
    s = f / (f + 2.0)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    n = exponent.cast("sitofp", scalar_type(x.type))
    result = code.fma(n, LN2_HIGH, code.fma(n, LN2_LOW, code.fma(s, series - f, f)))  # 2 atanh(s), with 2 s = f - s f
    special = (x <= -form.tiny).choose(math.nan, (x < form.tiny).choose(-math.inf, x))
    return ((x >= form.tiny) & (x < math.inf)).choose(result, special)


def log1p(x: Value) -> Value:
    u = x + 1.0
    lost = ((u > 0.0) & (u < math.inf)).choose((x - (u - 1.0)) / u, 0.0)
    return (u == 1.0).choose(x, log(u) + lost)


def _round_to(x: Value, dtype: str) -> Value:
    """x as a narrower type would hold it."""
    wide = scalar_type(x.type)
    if dtype == "float32":
        return x.cast("fptrunc", FLOATS[4]).cast("fpext", wide)
    # Adding and removing a number whose last place is the narrow type's rounds to even, below its normals too.
    mantissa, lowest, largest = {"float16": (10, -14, 65504.0), "bfloat16": (7, -126, (2 - 2**-7) * 2.0**127)}[dtype]
    code, form = x.code, _format(x)
    size = code.intrinsic("fabs", x)
    scale = _from_bits(_bits(size) & -(1 << form.mantissa), x).at_least(2.0**lowest).at_most(2.0**127)
    shifter = 2.0 ** (form.mantissa - mantissa)
    rounded = (size / scale + shifter - shifter) * scale
    return code.intrinsic("copysign", (rounded > largest).choose(math.inf, rounded), x)


def _flag(test: Callable[..., Value]) -> Callable[..., Value]:
    """Flags are held as the floats 0 and 1."""
    return lambda x, *rest: test(x, *rest).choose(x.code.value(1.0, x.type), 0.0)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *rest: x.code.intrinsic(name, x, *rest)


def _flushed(x: Value) -> Value:
    return (x.code.intrinsic("fabs", x) < _format(x).tiny).choose(x * 0.0, x)


def _from_libm(name: str) -> Callable[..., Value]:
    """One lane at a time, for the functions that cells rarely use."""

    def apply(x: Value, *rest: Value) -> Value:
        scalar = scalar_type(x.type)
        symbol = name + "f" * (scalar == FLOATS[4])
        vectors = [_flushed(operand) for operand in (x, *rest)]
        lanes = [[vector.lane(index) for vector in vectors] for index in range(x.type.count)]
        return x.code.vector([x.code.call(symbol, *operands, result=scalar) for operands in lanes])

    return apply


LIBM = "sin cos tan asin acos atan atan2 sinh cosh asinh acosh atanh erf erfc cbrt pow exp2 log2".split()  # noqa: SIM905

# Slow enough that a value which two passes need is stored rather than computed twice.
COSTLY: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "tanh": tanh,
    "logistic": logistic,
    "sqrt": _intrinsic("sqrt"),
    "rsqrt": lambda x: 1.0 / x.code.intrinsic("sqrt", x),
    "rem": operator.mod,
    **{name: _from_libm(name) for name in LIBM},
}

# Each takes its operands, then any attribute of its node. Names are those of JAX's primitives where there is one.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **COSTLY,
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "fma": _intrinsic("fma"),
    "fmuladd": _intrinsic("fmuladd"),
    "square": lambda x: x * x,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "abs": _intrinsic("fabs"),
    "floor": _intrinsic("floor"),
    "ceil": _intrinsic("ceil"),
    "round_away": _intrinsic("round"),
    "round_even": _intrinsic("roundeven"),
    "sign": lambda x: (x > 0.0).choose(1.0, (x < 0.0).choose(-1.0, x)),
    "max": _intrinsic("maximum"),
    "min": _intrinsic("minimum"),
    "is_finite": _flag(lambda x: x.code.intrinsic("fabs", x) < math.inf),
    **{name: _flag(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "and": _flag(lambda x, y: (x != 0.0) & (y != 0.0)),
    "or": _flag(lambda x, y: (x != 0.0) | (y != 0.0)),
    "xor": _flag(operator.ne),
    "not": _flag(lambda x: x == 0.0),
    "select_n": lambda flag, no, yes: (flag != 0.0).choose(yes, no),
    "round_to": _round_to,
    "mask_bits": lambda x, mask: _from_bits(_bits(x) & mask, x),
}
