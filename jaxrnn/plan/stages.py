"""Moving work out of the time loop: before it if it does not need the state, after it if the state does not need it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxrnn.plan import direct, merging
from jaxrnn.plan import equations as eq
from jaxrnn.plan.equations import Atom, Equations
from jaxrnn.plan.loop import Loop, Operands, Results

Choice = Callable[[Loop, JaxprEqn], bool]
Runner = Callable[[Loop, Operands], Results]


class Stages(NamedTuple):
    before: Equations
    during: Equations
    after: Equations


def obstacle(loop: Loop) -> str | None:
    """Why nothing may be moved, so that the step must run as it is written."""
    for equation in loop.equations:
        if equation.effects:
            return f"its step has a side effect or talks to other devices, in {equation.primitive.name}"
    constant, _ = eq.partition(loop.equations, (*loop.reads.state, *loop.reads.inputs))
    if any(equation.primitive.name == "custom_vjp_call" and not _has_linear_rule(equation) for equation in constant):
        return "a value that is constant in time has a custom_vjp that is not linear, and so must see each step"
    return None


def _has_linear_rule(equation: JaxprEqn) -> bool:
    inputs = list(eq.variables(equation.invars))

    def transposed(*arrays: jax.Array) -> Any:
        results, pull_back = jax.vjp(
            lambda *a: eq.evaluate([equation], dict(zip(inputs, a, strict=True)), equation.outvars), *arrays
        )
        return jax.linear_transpose(pull_back, results)(arrays)

    try:
        jax.eval_shape(transposed, *(eq.abstract(var.aval) for var in inputs))
    except (AssertionError, NotImplementedError, TypeError, ValueError):  # how JAX refuses what it cannot transpose
        return False
    return True


def split(loop: Loop, leaves: Choice) -> Stages:
    """Takes out the equations that `leaves` chooses, where that is possible, with those that must go with them."""
    stateless, _ = eq.partition(loop.equations, loop.reads.state)
    pinned = eq.needed(loop.equations, loop.writes.totals)
    for_totals = eq.variables(loop.writes.totals)
    movable = [equation for equation in stateless if for_totals.keys().isdisjoint(equation.outvars)]
    before = eq.needed(stateless, eq.written_by(equation for equation in movable if leaves(loop, equation)))
    rest = eq.without(loop.equations, before)
    optional = eq.without(rest, (*pinned, *eq.needed(rest, loop.writes.state)))
    return Stages(
        before, *eq.partition(rest, eq.written_by(equation for equation in optional if leaves(loop, equation)))
    )


def run_staged(loop: Loop, operands: Operands, leaves: Choice, run: Runner, *, guard: bool) -> Results:
    """Runs what is constant in time once, the stages before and after on all steps at once, and the rest by `run`."""
    loop, operands = merging.merged(*_without_constant_work(loop, operands, guard))
    before, during, after = split(loop, leaves)
    known = _Known(loop, operands, guard)
    known.map(before, eq.read_by((*during, *after), loop.writes.flat()))

    recurrent = eq.written_by(during) | eq.variables(loop.reads.state)
    outputs = tuple(var for var in eq.read_by(after, loop.writes.outputs) if var in recurrent)
    writes = loop.writes._replace(outputs=outputs)
    inner = known.loop_of(during, writes, loop.reads.state)
    results = run(*inner) if writes.flat() else writes
    known.inputs.update(zip(outputs, results.outputs, strict=True))

    rest = [atom for atom in loop.writes.outputs if not (isinstance(atom, Var) and atom in recurrent)]
    late = iter(known.run(after, rest).outputs)
    return results._replace(
        outputs=tuple(
            known.inputs[a] if isinstance(a, Var) and a in recurrent else next(late) for a in loop.writes.outputs
        )
    )


def _without_constant_work(loop: Loop, operands: Operands, guard: bool) -> tuple[Loop, Operands]:
    """Evaluates what depends on the weights alone, and then what depends on the row alone."""
    reads, live = loop.reads, operands.live
    of_weights, rest = eq.partition(loop.equations, (*reads.rows, *reads.state, *reads.inputs))
    of_rows, rest = eq.partition(rest, (*reads.state, *reads.inputs))
    known = _Known(loop, operands, guard)
    if of_weights:
        weights = direct.guard_weights(operands.weights, live) if guard and live is not None else operands.weights
        derived = eq.written_by(of_weights)
        values = eq.evaluate(of_weights, dict(zip(reads.weights, weights, strict=True)), derived)
        known.weights.update(zip(derived, values, strict=True))
    if of_rows:
        wanted = [var for var in eq.written_by(of_rows) if var in eq.read_by(rest, loop.writes.flat())]
        once, arrays = known.loop_of(of_rows, Results((), tuple(wanted)))
        arrays = arrays._replace(live=None if live is None else live.any(1, keepdims=True))
        outputs = direct.run(once.replace(steps=1), arrays, guard=guard).outputs
        known.rows.update((var, output[:, 0]) for var, output in zip(wanted, outputs, strict=True))
    return known.loop_of(rest, loop.writes, reads.state)


class _Known:
    """The arrays computed so far for a loop's variables, by the axes that they have."""

    def __init__(self, loop: Loop, operands: Operands, guard: bool) -> None:
        self.loop, self.live, self.guard = loop, operands.live, guard
        self.weights, self.rows, self.state, self.inputs = (
            dict[Var, Any](zip(group, arrays, strict=True))
            for group, arrays in zip(loop.reads[:4], operands, strict=False)
        )

    def loop_of(self, equations: Equations, writes: Results, state: Sequence[Var] = ()) -> tuple[Loop, Operands]:
        """A loop over `equations`, with just the operands that it reads."""
        read = eq.read_by(equations, writes.flat())
        groups = [{var: group[var] for var in group if var in read} for group in (self.weights, self.rows, self.inputs)]
        groups.insert(2, {var: self.state[var] for var in state})
        reads, arrays = [tuple(group) for group in groups], [tuple(group.values()) for group in groups]
        loop = self.loop.replace(equations=equations, reads=Operands(*reads), writes=writes)
        return loop, Operands(*arrays)._replace(live=self.live)

    def run(self, equations: Equations, outputs: Sequence[Atom]) -> Results:
        writes = Results((), tuple(outputs))
        return direct.run(*self.loop_of(equations, writes), guard=self.guard) if outputs else writes

    def map(self, equations: Equations, wanted: Iterable[Var]) -> None:
        outputs = [var for var in eq.written_by(equations) if var in wanted]
        self.inputs.update(zip(outputs, self.run(equations, outputs).outputs, strict=True))
