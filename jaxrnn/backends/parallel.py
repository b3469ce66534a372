"""An associative scan over time, for a step whose new state is an elementwise affine function of the old.

Each step is a map `state -> slopes * state + offsets`, and maps compose. The parts of a state may mix, as
the real and imaginary parts of a complex one do, so `slopes[i][j]` says how part j enters part i.

Composing maps is as accurate as stepping only while they do not amplify: a product of large slopes overflows, or
cancels against the offsets, even if the state itself stays small. Such a loop is run step by step instead, and so
is one that meets an infinity or a NaN, which no slope of 0 could stop at a reset.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn, Var

from jaxrnn.backends import scan, unrolled
from jaxrnn.masks import select
from jaxrnn.plan import direct
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Arrays, Loop, Operands, Results

Parts = dict[int, jax.Array]  # by their places in the state

LINEAR = {"add", "add_any", "sub", "neg", "convert_element_type", "copy", "pvary", "select_n"}
LARGEST_GAIN = 16  # by which any run of steps may multiply the state


class NotAffine(Exception):
    """Says how the step is not an elementwise affine function of its state."""


class Map(NamedTuple):
    slopes: dict[tuple[int, int], jax.Array]
    offsets: Parts


def obstacle(loop: Loop) -> str | None:
    try:
        _couplings(loop)
    except NotAffine as error:
        return str(error)
    return None


def map_size(loop: Loop) -> int:
    """The bytes of one step's slopes and offsets, for one row of a loop that has no `obstacle`."""
    parts = [(loop.reads.state[i].aval, 1 + (i == j)) for i, j in _couplings(loop)]
    return sum(arrays * aval.size * aval.dtype.itemsize for aval, arrays in parts)


def _couplings(loop: Loop) -> list[tuple[int, int]]:
    """The pairs (i, j) such that part j of the state reaches part i, in one step or in several."""
    read = eq.read_by(loop.equations, loop.writes.flat())
    carried = [index for index, var in enumerate(loop.reads.state) if var in read]
    sources = {loop.reads.state[index]: {index} for index in carried}
    for var in sources:
        if not eq.is_inexact(var):
            raise NotAffine(f"a part of its state has the type {var.aval.dtype}")
    for equation in eq.needed(loop.equations, [loop.writes.state[index] for index in carried]):
        stateful = [isinstance(atom, Var) and atom in sources for atom in equation.invars]
        if any(stateful):
            _check(equation, stateful)
            sources[equation.outvars[0]] = set().union(*(sources.get(var, ()) for var in eq.variables(equation.invars)))
    reach = {i: {i}.union(*(sources.get(var, ()) for var in eq.variables([loop.writes.state[i]]))) for i in carried}
    for _ in carried:
        reach = {i: set().union(*(reach[j] for j in reach[i])) for i in carried}
    return [(i, j) for i in carried for j in sorted(reach[i])]


def _check(equation: JaxprEqn, stateful: list[bool]) -> None:
    name, result = equation.primitive.name, equation.outvars[0]
    is_scaling = (name == "mul" and not all(stateful)) or (name == "div" and not stateful[1])
    kinds = {atom.aval.dtype.kind for atom in equation.invars} - {result.aval.dtype.kind}
    if not (is_scaling or name in LINEAR) or not eq.is_inexact(result) or "c" in kinds:
        raise NotAffine(f"its old state reaches the new one through {name}, which is not elementwise and affine in it")
    if any(flag and atom.aval.shape != result.aval.shape for flag, atom in zip(stateful, equation.invars, strict=True)):
        raise NotAffine(f"{name} broadcasts a part of its state")


def run(loop: Loop, operands: Operands) -> Results:
    """The results of a loop that has no totals and no `obstacle`. They are not for JAX to differentiate."""
    states = _states_before_each_step(loop, operands)
    is_sound = functools.reduce(jnp.logical_and, (jnp.isfinite(part).all() for part in states.values()), jnp.bool_(1))
    return jax.lax.cond(
        _in_every_copy(is_sound), lambda: _results(loop, operands, states), lambda: unrolled.run(loop, operands)
    )


@custom_vmap
def _in_every_copy(flag: jax.Array) -> jax.Array:
    """One flag for all that `vmap` maps over, since `cond` would otherwise run both of its branches."""
    return flag


_in_every_copy.def_vmap(lambda _size, _mapped, flags: (_in_every_copy(flags.all()), False))


def _states_before_each_step(loop: Loop, operands: Operands) -> Parts:
    """For the parts that the step reads. They are finite only if they can be trusted."""
    live, pairs = operands.live, _couplings(loop)
    if not pairs:
        return {}
    slopes, offsets = _maps_of_steps(loop, operands, pairs)
    if live is not None:  # a masked step is the identity, and its slopes and offsets came back as zeros
        slopes = {(i, j): select(live, slope, 1) if i == j else slope for (i, j), slope in slopes.items()}

    def delayed(first: Any, rest: Any) -> Any:
        def join(first: jax.Array, rest: jax.Array) -> jax.Array:
            return jnp.concatenate([rest[:, 1:], first] if loop.reverse else [first, rest[:, :-1]], axis=1)

        return jax.tree.map(join, first, rest)

    # With the starting state as a first, constant map, the offsets of the composed maps are the states.
    start = {i: operands.state[i][:, None] for i in offsets}
    slopes = delayed(jax.tree.map(lambda slope: jnp.zeros_like(slope[:, :1]), slopes), slopes)

    def solved(offsets: Parts) -> Parts:
        return jax.lax.associative_scan(_compose, Map(slopes, offsets), reverse=loop.reverse, axis=1).offsets

    # Slopes and offsets lose digits that the step as it is written keeps, as in h + 1e-5 * (x - h). So the step is
    # taken from each state, and what the next state misses it by is carried forward as a correction.
    rough = solved(delayed(start, offsets))
    new = _steps_from(loop.replace(writes=Results(loop.writes.state, ())), operands, rough).state
    stepped = {i: new[i] if live is None else select(live, new[i], rough[i]) for i in rough}
    return jax.tree.map(jnp.add, rough, solved(jax.tree.map(jnp.subtract, delayed(start, stepped), rough)))


def _steps_from(loop: Loop, operands: Operands, states: Parts) -> Results:
    """Every step at once, each from its own state. The new states have a time axis too."""
    reads = loop.reads._replace(state=(), inputs=(*loop.reads.inputs, *(loop.reads.state[i] for i in states)))
    arrays = operands._replace(state=(), inputs=(*operands.inputs, *states.values()))
    writes = loop.writes.flat()
    at_once = loop.replace(equations=eq.needed(loop.equations, writes), reads=reads, writes=Results((), writes))
    return loop.results(_at_once(at_once, arrays))


def _results(loop: Loop, operands: Operands, states: Parts) -> Results:
    results = _steps_from(loop, operands, states)
    if (live := operands.live) is None:
        return results._replace(state=tuple(new[:, 0 if loop.reverse else -1] for new in results.state))
    finals = (direct.first_live(new, live, not loop.reverse) for new in results.state)
    return results._replace(state=tuple(map(functools.partial(select, live.any(1)), finals, operands.state)))


def _at_once(loop: Loop, operands: Operands) -> Arrays:
    return direct.run(loop, operands, guard=scan.notices_padding(loop.equations)).outputs


def _maps_of_steps(loop: Loop, operands: Operands, pairs: list[tuple[int, int]]) -> Map:
    parts = sorted({i for i, _ in pairs})
    writes = [loop.writes.state[i] for i in parts]
    equations = eq.needed(loop.equations, writes)

    def one_step(reads: Operands) -> Map:
        def new_state(state: Arrays) -> Parts:
            known = dict(zip(loop.reads._replace(state=()).flat(), reads.flat(), strict=True))
            known |= {loop.reads.state[i]: part for i, part in zip(parts, state, strict=True)}
            return dict(zip(parts, eq.evaluate(equations, known, writes), strict=True))

        zeros = tuple(eq.zeros(loop.reads.state[i]) for i in parts)
        offsets, linear = jax.linearize(new_state, zeros)
        columns = {j: linear(tuple(zero + int(i == j) for i, zero in zip(parts, zeros, strict=True))) for j in parts}
        return Map({(i, j): columns[j][i] for i, j in pairs}, offsets)

    traced = eq.trace(one_step, jax.tree.map(lambda var: eq.abstract(var.aval), loop.reads._replace(state=())))
    atoms, structure = jax.tree.flatten(traced.results)
    (reads,) = traced.arguments
    at_once = loop.replace(equations=traced.equations, reads=reads, writes=Results((), tuple(atoms)))
    return jax.tree.unflatten(structure, _at_once(at_once, operands._replace(state=())))


def _compose(first: Map, second: Map) -> Map:
    # A slope on a cycle compounds, whereas any other only changes units. NaN carries the alarm to the states.
    slopes = {
        (i, j): jnp.where(abs(slope) <= LARGEST_GAIN, slope, jnp.nan) if (j, i) in second.slopes else slope
        for (i, j), slope in second.slopes.items()
    }

    def through(i: int, earlier: Parts) -> Any:
        terms = (slopes[i, k] * value.astype(slopes[i, k].dtype) for k, value in earlier.items() if (i, k) in slopes)
        return functools.reduce(jax.lax.add, terms)

    def column(j: int) -> Parts:
        return {k: slope for (k, source), slope in first.slopes.items() if source == j}

    return Map(
        {(i, j): through(i, column(j)) for i, j in slopes},
        {i: through(i, first.offsets) + offset for i, offset in second.offsets.items()},
    )
