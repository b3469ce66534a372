"""Joining the matmuls of one vector with several weights, as in a cell that has a matrix for each gate."""

from __future__ import annotations

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands


def merged(loop: Loop, operands: Operands) -> tuple[Loop, Operands]:
    """`loop` with each such family as one matmul and a split. Weights that it no longer reads are left in place."""
    weights = dict(zip(loop.reads.weights, operands.weights, strict=True))
    recurrent = eq.written_by(eq.needed(loop.equations, loop.writes.state))
    families: dict[Any, list[tuple[JaxprEqn, jax.Array]]] = collections.defaultdict(list)
    for dot in loop.equations:
        if dot.primitive.name == "dot_general" and sorted(atom.aval.ndim for atom in dot.invars) == [1, 2]:
            side = dot.invars[1].aval.ndim - 1
            vector, weight, axes = dot.invars[1 - side], dot.invars[side], dot.params["dimension_numbers"][0][side]
            if weight in weights and axes:
                # What only the outputs need may yet leave the loop, so it joins only its like.
                kind = vector, side, axes, weight.aval.dtype, dot.outvars[0].aval.dtype, dot.params["precision"]
                families[*kind, dot.outvars[0] in recurrent].append((dot, weights[weight]))

    replacements: dict[int, eq.Equations] = {}
    for (vector, side, (axis,), *_), family in families.items():
        if len(family) > 1:
            dots, matrices = zip(*family, strict=True)
            matrix = jnp.concatenate(matrices, axis=1 - axis)
            weight, equations = _one_matmul(dots, vector, jax.typeof(matrix), side)
            weights[weight] = matrix
            replacements |= dict.fromkeys(map(id, dots), ()) | {id(dots[0]): equations}
    equations = tuple(new for old in loop.equations for new in replacements.get(id(old), [old]))
    loop = loop.replace(equations=equations, reads=loop.reads._replace(weights=tuple(weights)))
    return loop, operands._replace(weights=tuple(weights.values()))


def _one_matmul(dots: tuple[JaxprEqn, ...], vector: Var, matrix: Any, side: int) -> tuple[Var, eq.Equations]:
    """The variable for the joined weight, and the equations that give the results of `dots` from it."""
    results = [dot.outvars[0] for dot in dots]
    sizes = [result.aval.size for result in results]
    weight, product = Var(matrix), Var(results[0].aval.update(shape=(sum(sizes),)))
    dot = dots[0].replace(invars=[vector, weight][:: 1 if side else -1], outvars=[product])
    (split,) = eq.trace(lambda whole: jnp.split(whole, np.cumsum(sizes)[:-1]), eq.abstract(product.aval)).equations
    return weight, (dot, split.replace(invars=[product], outvars=results))
