"""The JAX primitives that a kernel has, and what each does to values. To add one, add it to `RULES`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxrnn.backends.cpu import maths, values
from jaxrnn.backends.cpu.program import Node, Unsupported, constant
from jaxrnn.backends.cpu.stage import StageBuilder
from jaxrnn.backends.cpu.values import Value
from jaxrnn.plan import equations as eq
from jaxrnn.plan import layouts

Rule = Callable[[StageBuilder, JaxprEqn, list[Value]], list[Value]]

TYPES = {np.dtype(kind) for kind in (np.bool_, np.float16, jnp.bfloat16, np.float32, np.float64)}
LARGEST_VALUE = 2**20  # elements of one row's value


def check(equation: JaxprEqn) -> None:
    """Raises unless the kernel has this primitive, for these types and sizes."""
    name, atoms = equation.primitive.name, [*equation.invars, *equation.outvars]
    if name not in RULES:
        raise Unsupported(f"has no {name}")
    if name == "dot_general" and equation.outvars[0].aval.dtype == bool:
        raise Unsupported("has no matmul of booleans")
    if (algorithm := equation.params.get("precision")) and not _is_plain(algorithm, equation):
        raise Unsupported(f"has no matmul by the algorithm {algorithm}")
    if not _handles_bits(equation):
        for atom in atoms:
            if atom.aval.dtype not in TYPES:
                raise Unsupported(f"has no {name} on {atom.aval.dtype}")
    smallest = 0 if name in ("slice", "split", "concatenate", "pad") else 1
    if any(not isinstance(atom.aval.size, int) or atom.aval.size < smallest for atom in atoms):
        raise Unsupported(f"has no {name} on arrays of empty or unknown shape")


def _is_plain(precision: Any, dot: JaxprEqn) -> bool:
    """Whether a CPU multiplies in the operands' own type at this precision."""
    if not isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return True
    types = {atom.aval.dtype.name for atom in dot.invars}
    return precision == jax.lax.DotAlgorithmPreset.F32_F32_F32 and types == {"float32"}


def _handles_bits(equation: JaxprEqn) -> bool:
    """Whether this is part of clearing a float's low bits, which JAX's exact GELU does."""
    if not eq.variables(equation.invars):  # an integer literal would be read as its value, not as its bits
        return False
    name, last, result = equation.primitive.name, equation.invars[-1], equation.outvars[0].aval
    if name == "bitcast_convert_type":
        return {last.aval.dtype.name, result.dtype.name} in ({"float32", "int32"}, {"float64", "int64"})
    return name == "and" and result.dtype.kind == "i" and isinstance(last, Literal)


def _indices(atom: Any, start: int = 0) -> np.ndarray:
    if atom.aval.size > LARGEST_VALUE:
        raise Unsupported(f"has no room for a value of shape {atom.aval.shape} in each row")
    return start + np.arange(atom.aval.size).reshape(atom.aval.shape)


def _pointwise(build: Callable[..., Node]) -> Rule:
    """`build(equation, *nodes)` gives the expression. Operands broadcast, as they do in JAX's binary primitives."""

    def rule(stage: StageBuilder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        shape = equation.outvars[0].aval.shape
        operands = [
            value if atom.aval.shape == shape else stage.rearranged(value, np.broadcast_to(_indices(atom), shape))
            for atom, value in zip(equation.invars, operands, strict=True)
        ]
        return [stage.elementwise(functools.partial(build, equation), operands)]

    return rule


def _layout(stage: StageBuilder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    starts = np.cumsum([0, *map(values.size, operands)])
    joined = sum(operands, ())
    return [stage.rearranged(joined, part) for part in layouts.moved(equation, map(_indices, equation.invars, starts))]


def _reduction(function: str) -> Rule:
    def rule(stage: StageBuilder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        return [_reduce(stage, function, operands[0], equation.invars[0].aval.shape, equation.params["axes"])]

    return rule


def _reduce(stage: StageBuilder, function: str, value: Value, shape: tuple[int, ...], axes: tuple[int, ...]) -> Value:
    folded = sorted(axis for axis in axes if shape[axis] > 1)
    kept = [axis for axis in range(len(shape)) if axis not in axes and shape[axis] > 1]
    count, results = (math.prod(shape[axis] for axis in group) for group in (folded, kept))
    if not folded:
        return value
    if kept and folded[-1] < kept[0]:
        return stage.reduced(function, value, count, results, over_outer=True)
    order = np.moveaxis(np.arange(count * results).reshape(shape), folded, range(-len(folded), 0))
    return stage.reduced(function, stage.rearranged(value, order), results, count)


def _dot(stage: StageBuilder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    """A product and a sum, for the dots that are not a vector times a weight matrix."""
    contracted, shared = equation.params["dimension_numbers"]
    labels = [[(side, axis) for axis in range(atom.aval.ndim)] for side, atom in enumerate(equation.invars)]
    for left, right in (*zip(*contracted, strict=True), *zip(*shared, strict=True)):
        labels[1][right] = labels[0][left]
    sizes = {
        label: n
        for own, atom in zip(labels, equation.invars, strict=True)
        for label, n in zip(own, atom.aval.shape, strict=True)
    }
    summed, common = ([labels[0][axis] for axis in pair[0]] for pair in (contracted, shared))
    result = common + [label for label in labels[0] + labels[1] if label not in summed + common]
    # The larger factor keeps its order, so that it is read along its rows.
    larger = int(equation.invars[1].aval.size > equation.invars[0].aval.size)
    order = list(dict.fromkeys(labels[larger] + labels[1 - larger])) if summed else result
    shape = tuple(sizes[label] for label in order)
    if math.prod(shape) > LARGEST_VALUE or sum(size > 1 for size in shape) > 2:
        raise Unsupported(f"has no matmul of shapes {[atom.aval.shape for atom in equation.invars]} within one step")

    factors = []
    for own, atom, value in zip(labels, equation.invars, operands, strict=True):
        indices = _indices(atom).transpose([own.index(label) for label in order if label in own])
        indices = indices.reshape([sizes[label] if label in own else 1 for label in order])
        factors.append(stage.rearranged(value, np.broadcast_to(indices, shape)))
    product = stage.elementwise(functools.partial(Node, "mul"), factors)
    total = _reduce(stage, "add", product, shape, tuple(map(order.index, summed)))
    left = [label for label in order if label not in summed]
    indices = np.arange(values.size(total)).reshape([sizes[label] for label in left])
    return [stage.rearranged(total, indices.transpose([left.index(label) for label in result]))]


def _integer_power(equation: JaxprEqn, x: Node) -> Node:
    def power(n: int) -> Node:
        if n < 2:
            return x if n else constant(1)
        return Node("mul", x, power(n - 1)) if n % 2 else Node("square", power(n // 2))

    n = equation.params["y"]
    return power(n) if n >= 0 else Node("div", constant(1), power(-n))


def _polynomial(_: JaxprEqn, x: Node, *coefficients: Node) -> Node:
    return functools.reduce(lambda total, coefficient: Node("fmuladd", total, x, coefficient), reversed(coefficients))


def _convert(equation: JaxprEqn, x: Node) -> Node:
    """Rounding to a narrower float is left to the caller, who does it after every primitive."""
    return Node("ne", x, constant(0)) if equation.outvars[0].aval.dtype == bool else x


def _and(equation: JaxprEqn, x: Node, y: Node) -> Node:
    return Node("mask_bits", x, attribute=int(equation.invars[1].val)) if _handles_bits(equation) else Node("and", x, y)


def _round(equation: JaxprEqn, x: Node) -> Node:
    to_even = equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return Node("round_even" if to_even else "round_away", x)


def _same(_: StageBuilder, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
    return operands


# These move or choose values, and so never need rounding.
EXACT: dict[str, Rule] = {
    **dict.fromkeys((*layouts.UNMOVED, "bitcast_convert_type"), _same),
    **dict.fromkeys(layouts.MOVES, _layout),
    "select_n": _pointwise(lambda _, flag, *cases: Node("select_n", flag, cases[0], cases[-1])),
    "clamp": _pointwise(lambda _, low, x, high: Node("min", Node("max", x, low), high)),
    "and": _pointwise(_and),
    **{
        f"reduce_{name}": _reduction(function)
        for name, function in {"max": "max", "min": "min", "or": "max", "and": "min"}.items()
    },
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(maths.FUNCTIONS, _pointwise(lambda equation, *operands: Node(equation.primitive.name, *operands))),
    **EXACT,
    "convert_element_type": _pointwise(_convert),
    "integer_pow": _pointwise(_integer_power),
    "polynomial": _pointwise(_polynomial),
    "round": _pointwise(_round),
    "reduce_sum": _reduction("add"),
    "reduce_prod": _reduction("mul"),
    "dot_general": _dot,
}
