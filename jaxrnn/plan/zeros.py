"""Leaving out the part of a backward loop whose cotangents are zero.

That saves work, but is also needed for a right answer: a result that the loss never uses may have an
infinite derivative, as a norm has at zero, and zero times that is NaN.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from jax.extend.core import Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, keep


def skipped(loop: Loop, operands: Operands, linear: Sequence[Var]) -> tuple[Loop, Operands]:
    """For a `loop` that is linear in some of its reads, of which those that are None in `operands` are zero.

    The new loop lacks the totals that are zero, and reads any other zero that it needs as a weight.
    """
    arrays = loop.bound(operands)
    present = {var for var in linear if arrays[var] is not None}
    while True:
        reached = _reached(loop, present)
        grown = {
            var
            for var, new in zip(loop.reads.state, loop.writes.state, strict=True)
            if reached & eq.variables([new]).keys()
        }
        if grown <= present:
            break
        present |= grown

    zero = _reached(loop, linear) - reached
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
    return loop.replace(equations=equations, reads=reads, writes=writes), Operands(*groups)._replace(live=operands.live)


def _reached(loop: Loop, sources: Collection[Var]) -> set[Var]:
    return {*sources, *eq.written_by(eq.partition(loop.equations, sources)[1])}
