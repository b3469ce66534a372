"""Recognising the product that kernels are built around: a vector times a weight matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Loop


class WeightDot(NamedTuple):
    """A dot of a vector with a weight matrix, whose `contracted` axes are in the order of the vector's."""

    vector: Atom
    weight: Var
    contracted: tuple[int, ...]
    depth: int
    width: int


def as_weight_dot(loop: Loop, equation: JaxprEqn) -> WeightDot | None:
    if equation.primitive.name != "dot_general":
        return None
    contracted, (shared, _) = equation.params["dimension_numbers"]
    for side in 1, 0:
        vector, weight, width = equation.invars[1 - side], equation.invars[side], equation.outvars[0].aval.size
        depth = math.prod(weight.aval.shape[axis] for axis in contracted[side])
        is_weight = any(weight is var for var in loop.reads.weights)
        if is_weight and not shared and vector.aval.size == depth and width > 1:
            axes = tuple(axis for _, axis in sorted(zip(contracted[1 - side], contracted[side], strict=True)))
            return WeightDot(vector, weight, axes, depth, width)
    return None
