"""Leaving out the part of a backward loop whose cotangents are zero.

That saves work, but is also needed for a right answer: a result that the loss never uses may have an
infinite derivative, as a norm has at zero, and zero times that is NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, keep

# The primitives whose result is zero: if any operand is; if the first is; if all are; if all that are cotangents are,
# since JAX puts zeros in the other places.
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
SCALINGS = {"neg", "div", "copy", "pvary", "convert_element_type", "real", "imag", "conj", "reduce_sum", "cumsum"}
MOVES = {"reshape", "squeeze", "transpose", "broadcast_in_dim", "rev", "tile", "split", "unstack"}
MAPS = SCALINGS | MOVES | {"slice", "dynamic_slice", "gather"}
SUMS = {"add", "add_any", "sub"}
JOINS = {"select_n", "pad", "concatenate", "stack", "complex", "dynamic_update_slice", "scatter-add"}


def skipped(loop: Loop, operands: Operands, linear: Sequence[Var]) -> tuple[Loop, Operands, bool]:
    """For a `loop` that is linear in some of its reads, of which those that are None in `operands` are zero.

    The new loop lacks the totals that are zero, and reads any other zero that it needs as a weight. The flag
    says whether every zero could be followed to its end.
    """
    arrays = loop.bound(operands)
    absent = {var for var in linear if arrays[var] is None}
    dependent = {*linear, *eq.written_by(eq.partition(loop.equations, linear)[1])}
    while True:
        zero, is_complete = _zeros(loop, absent, dependent)
        fed = loop.fed_by(dependent - zero)
        if fed.isdisjoint(absent):
            break
        absent -= fed

    kept = [equation for equation in loop.equations if zero.isdisjoint(equation.outvars)]
    writes = loop.writes._replace(totals=tuple(total for total in loop.writes.totals if total not in zero))
    equations = eq.needed(kept, writes.flat())
    fillers = [var for var in eq.read_by(equations, writes.flat()) if var in zero and var not in loop.reads.state]
    weights, inputs = (
        keep(group, [var not in zero for var in group]) for group in (loop.reads.weights, loop.reads.inputs)
    )
    reads = loop.reads._replace(weights=(*weights, *fillers), inputs=inputs)
    arrays |= {var: eq.zeros(var) for var in fillers}
    arrays |= {var: eq.zeros(var, loop.batch) for var in reads.state if arrays[var] is None}
    groups = (tuple(arrays[var] for var in group) for group in reads[:4])
    operands = Operands(*groups)._replace(live=operands.live)
    return loop.replace(equations=equations, reads=reads, writes=writes), operands, is_complete


def _zeros(loop: Loop, absent: set[Var], dependent: set[Var]) -> tuple[set[Var], bool]:
    """What is zero because `absent` is. A custom rule may do anything to a cotangent, and is not second-guessed."""
    zero, is_complete = set(absent), True
    for equation in loop.equations:
        name, flags = equation.primitive.name, [isinstance(a, Var) and a in zero for a in equation.invars]
        if not any(flags):
            continue
        has_others = any(var in dependent and var not in zero for var in eq.variables(equation.invars))
        if (
            name in PRODUCTS
            or (name in MAPS and flags[0])
            or (name in SUMS and all(flags))
            or (name in JOINS and not has_others)
        ):
            zero.update(equation.outvars)
        elif not (name in SUMS | JOINS and has_others):
            is_complete = False
    return zero, is_complete
