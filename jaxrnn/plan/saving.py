"""Choosing which of a step's values the forward pass saves; the backward pass recomputes the rest."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan import equations as eq

# Work that grows faster than its result, or whose cost is not visible here.
EXPENSIVE = {"dot_general", "conv_general_dilated", "scan", "while", "cond", "sort", "fft", "custom_linear_solve"}
UNCUTTABLE = 2**30


def is_expensive(equation: JaxprEqn) -> bool:
    if equation.primitive.name in eq.ALL_CALLS:
        body, _ = eq.inline([equation], equation.outvars, eq.ALL_CALLS, {})
        return any(map(is_expensive, body))
    return equation.primitive.name in EXPENSIVE


def choose(
    equations: Sequence[JaxprEqn], state: Collection[Var], free: Collection[Var], wanted: Collection[Var]
) -> list[Var]:
    """The smallest values from which `wanted` follows without the `state` or an expensive equation.

    The `free` values are kept anyway. This is a minimum cut; of equal cuts it takes the latest, which
    leaves the least to recompute.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import, and only gradients need it

    values = list(eq.variables(state) | eq.written_by(equations))
    index = {var: 2 + 2 * position for position, var in enumerate(values)}  # enters at index, leaves at index + 1
    source, sink = 0, 1
    unit = max(1, sum(var.aval.size for var in values) * 2 // UNCUTTABLE + 1)  # capacities have 32 bits
    edges = {(index[var], index[var] + 1): -(-var.aval.size // unit) for var in values if var not in free}
    edges |= {(source, index[var]): UNCUTTABLE for var in state}
    edges |= {(index[var] + 1, sink): UNCUTTABLE for var in wanted if var in index}
    for equation in equations:
        starts = [index[var] + 1 for var in eq.variables(equation.invars) if var in index]
        # A recomputed operand may differ in its last bit from the maximum that it was saved as.
        is_equality = equation.primitive.name in ("eq", "ne") and len(starts) == 2
        starts = [source] if is_equality or is_expensive(equation) else starts
        edges |= {(start, index[var]): UNCUTTABLE for start in starts for var in equation.outvars}
    if not edges:
        return []
    size = 2 + 2 * len(values)
    capacity = csr_array((np.array([*edges.values()], np.int32), tuple(np.array([*edges], np.int32).T)), (size, size))
    spare = capacity - csgraph.maximum_flow(capacity, source, sink).flow
    behind = set(csgraph.breadth_first_order((spare > 0).T, sink, return_predecessors=False).tolist())
    return [var for var in values if index[var] + 1 in behind and index[var] not in behind and var not in free]
