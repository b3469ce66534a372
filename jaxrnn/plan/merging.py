"""Joining the matmuls of one vector with several weights, as in a cell that has a matrix for each gate."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan.dots import as_weight_dot
from jaxrnn.plan.loop import Loop, Operands

# These pass no derivative on, or may not.
OPAQUE = {"stop_gradient", "floor", "ceil", "round", "sign", "cond", "scan", "while"}


def merged(loop: Loop, operands: Operands) -> tuple[Loop, Operands]:
    """`loop` with each such family as one matmul and a split. Weights that it no longer reads are left in place."""
    weights = dict(zip(loop.reads.weights, operands.weights, strict=True))
    replacements: dict[int, eq.Equations] = {}
    for (vector, side, axis, *_), alike in _grouped(loop.equations, functools.partial(_form, loop)):
        for _, dots in _grouped(alike, functools.partial(_fate, loop)):
            matrix = jnp.concatenate([weights[dot.invars[side]] for dot in dots], axis=1 - axis)
            weight, equations = _one_matmul(dots, vector, jax.typeof(matrix), side)
            weights[weight] = matrix
            replacements |= dict.fromkeys(map(id, dots), ()) | {id(dots[0]): equations}
    equations = tuple(new for old in loop.equations for new in replacements.get(id(old), [old]))
    loop = loop.replace(equations=equations, reads=loop.reads._replace(weights=tuple(weights)))
    return loop, operands._replace(weights=tuple(weights.values()))


def _grouped(equations: Iterable[JaxprEqn], key: Callable[[JaxprEqn], Any]) -> list[tuple[Any, list[JaxprEqn]]]:
    """The groups of two or more that share a key other than None."""
    groups = collections.defaultdict(list)
    for equation in equations:
        groups[key(equation)].append(equation)
    return [(shared, group) for shared, group in groups.items() if shared is not None and len(group) > 1]


def _form(loop: Loop, equation: JaxprEqn) -> tuple[Any, ...] | None:
    """For a vector times a weight matrix: the vector, the weight's side and contracted axis, and the types."""
    dot = as_weight_dot(loop, equation)
    if dot is None or (dot.vector.aval.ndim, dot.weight.aval.ndim, len(dot.contracted)) != (1, 2, 1):
        return None
    types = dot.weight.aval.dtype, equation.outvars[0].aval.dtype, equation.params["precision"]
    return dot.vector, equation.invars.index(dot.weight), *dot.contracted, *types


def _fate(loop: Loop, dot: JaxprEqn) -> frozenset[Var] | None:
    """The results that send a cotangent back to `dot`, if that is certain.

    Only dots of one fate are joined. Otherwise an unused one would get zeros for its cotangent, where alone it gets
    none, and zero times an infinite weight is NaN. It also keeps what only the outputs need out of the recurrence.
    """
    possible = _reached(loop, loop.equations, dot.outvars[0])
    certain = _reached(loop, tuple(filter(_is_transparent, loop.equations)), dot.outvars[0])
    return certain if certain == possible else None


def _is_transparent(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name in OPAQUE or not all(map(eq.is_inexact, equation.outvars)):
        return False
    return name not in eq.ALL_CALLS or _hands_back_a_cotangent(equation)


def _hands_back_a_cotangent(call: JaxprEqn) -> bool:
    """Whether a custom rule with one operand and one result makes the operand's cotangent from the result's."""
    operands = list(eq.variables(call.invars))
    if len(operands) != 1 or len(call.outvars) != 1 or not eq.is_inexact(operands[0]):
        return False

    def pulled(x: jax.Array, cotangent: jax.Array) -> Any:
        return jax.vjp(lambda x: eq.evaluate([call], {operands[0]: x}, call.outvars)[0], x)[1](cotangent)

    try:
        traced = eq.trace(pulled, *(eq.abstract(var.aval) for var in (*operands, *call.outvars)))
    except Exception:  # a rule that fails must not stop a program that takes no gradient
        return False
    return traced.arguments[1] in eq.read_by(traced.equations, traced.results)


def _reached(loop: Loop, equations: eq.Equations, source: Var) -> frozenset[Var]:
    """The inexact results that depend on `source` through `equations`, in its own step or a later one."""
    reached = {source}
    while True:
        reached.update(eq.written_by(eq.partition(equations, reached)[1]))
        if (fed := loop.fed_by(reached)) <= reached:
            return frozenset(filter(eq.is_inexact, reached.intersection(eq.variables(loop.writes.flat()))))
        reached |= fed


def _one_matmul(dots: list[JaxprEqn], vector: Var, matrix: Any, side: int) -> tuple[Var, eq.Equations]:
    """The variable for the joined weight, and the equations that give the results of `dots` from it."""
    results = [dot.outvars[0] for dot in dots]
    sizes = [result.aval.size for result in results]
    weight, product = Var(matrix), Var(results[0].aval.update(shape=(sum(sizes),)))
    dot = dots[0].replace(invars=[vector, weight][:: 1 if side else -1], outvars=[product])
    (split,) = eq.trace(lambda whole: jnp.split(whole, np.cumsum(sizes)[:-1]), eq.abstract(product.aval)).equations
    return weight, (dot, split.replace(invars=[product], outvars=results))
