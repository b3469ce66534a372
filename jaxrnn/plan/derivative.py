"""A loop's reverse-mode derivative: a forward loop that saves some values, and a backward loop that reads them.

Both come from JAX's own derivative of the step, so a cell's custom rules hold and nobody writes one.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan import saving, zeros
from jaxrnn.plan.equations import Atom, Equations
from jaxrnn.plan.loop import Arrays, Loop, Operands, Results, keep, spread
from jaxrnn.plan.stages import Runner

# Linear maps that commute with the sum over steps, and so can wait until it is done.
DEFERRED = {"add_any", "transpose", "reshape", "squeeze", "convert_element_type"}
LARGEST_TERM = 4096  # elements of a weight's gradient that is stored for every step, since it is no product


class NoDerivative(Exception):
    """The step has no backward loop worth running, and JAX should differentiate the plain loop."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Derivative:
    """`forward` is `loop` with the saved values after its outputs. `backward` reads, in each group:

    weights   the loop's weights, then the cotangents of its totals
    rows      the loop's rows
    state     the cotangents of the state, then the sums so far of the rows' cotangents
    inputs    the loop's inputs, the outputs of `forward`, then the cotangents of the loop's outputs
    """

    loop: Loop
    varied: Operands  # flags
    forward: Loop
    backward: Loop
    deferred: Equations  # from the backward totals to the cotangents of the weights
    weight_cotangents: tuple[Atom, ...]

    def pull_back(self, operands: Operands, outputs: Arrays, cotangents: Results, run: Runner) -> Operands:
        """The cotangents of the varied operands. `cotangents` has the inexact results', with None for zero."""
        loop, backward = self.loop, self.backward
        state_count = len(cotangents.state)
        arrays = Operands(
            (*operands.weights, *cotangents.totals),
            operands.rows,
            (*cotangents.state, *(eq.zeros(var, loop.batch) for var in backward.reads.state[state_count:])),
            (*operands.inputs, *outputs, *cotangents.outputs),
            operands.live,
        )
        linear = *backward.reads.weights[len(operands.weights) :], *backward.reads.state
        linear += backward.reads.inputs[len(operands.inputs) + len(outputs) :]
        pruned, arrays, is_complete = zeros.skipped(backward, arrays, linear)
        if not is_complete and (smaller := _without_unused_results(loop, cotangents)):
            plan = differentiate(smaller, self.varied)  # it saves other values, so its forward loop has to run
            given = (tuple(c for c in group if c is not None) for group in cotangents[1:])
            return plan.pull_back(operands, run(plan.forward, operands).outputs, Results(cotangents.state, *given), run)
        results = run(pruned, arrays)
        sums = {var: eq.zeros(var) for var in backward.writes.totals if var not in pruned.writes.totals}
        sums |= dict(zip(pruned.writes.totals, results.totals, strict=True))
        state = spread(results.state[:state_count], map(eq.is_inexact, loop.reads.state))
        weights = eq.evaluate(self.deferred, sums, self.weight_cotangents)
        return Operands(weights, results.state[state_count:], keep(state, self.varied.state), results.outputs)

    def __repr__(self) -> str:
        return f"Derivative({self.loop})"


def differentiate(loop: Loop, varied: Operands) -> Derivative:
    """The derivative with respect to the operands flagged in `varied`."""
    traced = _trace_both_ways(loop, varied._replace(state=tuple(map(eq.is_inexact, loop.reads.state))))
    traced = traced._replace(equations=_without_transposed_products(traced))
    reads, cotangents, sums = traced.arguments
    writes, pulled = traced.results
    primal, adjoint = eq.partition(traced.equations, (*cotangents.flat(), *sums))
    deferred, totals = _defer(traced.equations, pulled.weights)
    backward_writes = Results((*pulled.state, *pulled.rows), pulled.inputs, totals)
    adjoint = eq.needed(adjoint, backward_writes.flat())

    # What is constant in time is never saved: the backward loop computes it again, once.
    _, in_time = eq.partition(primal, (*reads.state, *reads.inputs))
    returned = eq.variables(writes.outputs)
    saved = saving.choose(in_time, reads.state, returned, eq.read_by(adjoint, backward_writes.flat()))
    forward_writes = writes._replace(outputs=(*writes.outputs, *saved))
    forward = loop.replace(equations=eq.needed(primal, forward_writes.flat()), reads=reads, writes=forward_writes)

    # A stored value takes over its variable, and any equation that also wrote it writes elsewhere.
    changing, stored = eq.written_by(in_time) | eq.variables(reads.state), {}
    for position, atom in enumerate(forward_writes.outputs):
        is_new = isinstance(atom, Var) and atom in changing and atom not in stored
        stored[atom if is_new else Var(atom.aval)] = position
    recomputed = [e.replace(outvars=[Var(v.aval) if v in stored else v for v in e.outvars]) for e in primal]
    backward = loop.replace(
        equations=eq.needed([*recomputed, *adjoint], backward_writes.flat()),
        reads=Operands(
            (*reads.weights, *cotangents.totals),
            reads.rows,
            (*cotangents.state, *sums),
            (*reads.inputs, *stored, *cotangents.outputs),
        ),
        writes=backward_writes,
        reverse=not loop.reverse,
    )
    return Derivative(loop, varied, forward, backward, deferred, pulled.weights)


def _without_unused_results(loop: Loop, cotangents: Results) -> Loop | None:
    """`loop` with only the work that the results with a cotangent need, if that is less. Other state is just held."""
    used = spread((c is not None for c in cotangents.flat()), map(eq.is_inexact, loop.writes.flat()), False)
    pruned, _, kept = loop.pruned(used)
    state = zip(kept.state, loop.writes.state, loop.reads.state, strict=True)
    writes = pruned.writes._replace(state=tuple(new if is_kept else old for is_kept, new, old in state))
    return None if writes == loop.writes else loop.replace(equations=pruned.equations, writes=writes)


def _trace_both_ways(loop: Loop, varied: Operands) -> eq.Traced:
    flags = varied._replace(live=None).flat()
    inexact = tuple(map(eq.is_inexact, loop.writes.flat()))

    def both_ways(reads: Operands, cotangents: Results, sums: Arrays) -> tuple[Results, Operands]:
        def step(chosen: Operands) -> tuple[Arrays, Arrays]:
            known = loop.bound(reads) | dict(zip(keep(loop.reads.flat(), flags), chosen.flat(), strict=True))
            writes = eq.evaluate(loop.equations, known, loop.writes.flat())
            return keep(writes, inexact), writes

        _, pull_back, writes = jax.vjp(step, Operands(*map(keep, reads[:4], varied)), has_aux=True)
        (pulled,) = pull_back(cotangents.flat())
        return loop.results(writes), pulled._replace(rows=tuple(map(jnp.add, sums, pulled.rows)))

    cotangents = Results(*(tuple(filter(eq.is_inexact, group)) for group in loop.writes))
    arguments = loop.reads, cotangents, keep(loop.reads.rows, varied.rows)
    try:
        traced = eq.trace(both_ways, *jax.tree.map(lambda atom: eq.abstract(atom.aval), arguments))
    except (ValueError, NotImplementedError) as error:  # as for a while loop, which forward mode may still pass
        raise NoDerivative(f"its step has no reverse-mode derivative ({error})") from error
    if traced.constants.keys() & eq.read_by(traced.equations, jax.tree.leaves(traced.results)).keys():
        raise NoDerivative("a custom derivative rule in it closes over an array")
    if any(equation.effects for equation in traced.equations):
        raise NoDerivative("its derivative has a side effect")
    return traced


def _without_transposed_products(traced: eq.Traced) -> Equations:
    """JAX writes a weight's gradient as (b a)^T. As a b, its sum needs no transposing."""
    makers = eq.written_by(traced.equations)

    def swapped(equation: JaxprEqn) -> JaxprEqn:
        is_swap = equation.primitive.name == "transpose" and equation.params["permutation"] == (1, 0)
        dot = makers.get(equation.invars[0]) if is_swap and isinstance(equation.invars[0], Var) else None
        if dot is None or dot.primitive.name != "dot_general" or any(atom.aval.ndim != 1 for atom in dot.invars):
            return equation
        precision = dot.params["precision"]
        params = dict(dot.params, precision=precision[::-1] if isinstance(precision, tuple) else precision)
        return dot.replace(invars=dot.invars[::-1], outvars=equation.outvars, params=params)

    return eq.needed([*map(swapped, traced.equations)], jax.tree.leaves(traced.results))


def _defer(equations: Equations, cotangents: tuple[Atom, ...]) -> tuple[Equations, tuple[Var, ...]]:
    """Splits the weights' cotangents into terms to sum over the steps, and what is done to the sums."""
    makers, deferred, terms = eq.written_by(equations), dict[int, Any](), dict[Var, None]()
    pending = list(eq.variables(cotangents))
    while pending:
        var = pending.pop()
        maker = makers.get(var)
        name = maker.primitive.name if maker else None
        is_linear = maker and name in DEFERRED and all(isinstance(a, Var) and eq.is_inexact(a) for a in maker.invars)
        if maker and (is_linear or _is_zero(var, makers)):
            deferred[id(maker)] = maker
            pending += eq.variables(maker.invars)
        elif name != "dot_general" and var.aval.ndim > 1 and var.aval.size > LARGEST_TERM:
            raise NoDerivative(f"the gradient of a weight of shape {var.aval.shape} comes from {name}, not a matmul")
        else:
            terms[var] = None
    return tuple(equation for equation in equations if id(equation) in deferred), tuple(terms)


def _is_zero(atom: Atom, makers: dict[Var, JaxprEqn]) -> bool:
    """Whether `atom` is what JAX gives as the cotangent of a weight that no derivative reaches."""
    if not isinstance(atom, Var):
        return bool(atom.val == 0)
    maker = makers.get(atom)
    return (
        maker is not None
        and maker.primitive.name in ("broadcast_in_dim", "pvary")
        and _is_zero(maker.invars[0], makers)
    )
