"""From a cell and a batch to a loop and its operands."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn import weights
from jaxrnn.cell import KEYS, Cell, PyTree, call, declared_extras
from jaxrnn.core.course import Course
from jaxrnn.masks import select
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, Results
from jaxrnn.plan.stages import Runner


def run_cell(cell: Cell, state: PyTree, xs: PyTree, course: Course, run: Runner, last: bool) -> tuple[PyTree, PyTree]:
    """Traces `cell` and has `run` execute it. With `last`, the outputs have only the last step that was read."""
    restarts, ends_restarted = course.restarts() if jax.tree.leaves(state) else (None, None)
    keys = course.keys if declared_extras(cell).keys() & set(KEYS) else None
    varying = _varying_axes((cell, state, xs, course))
    rows, inputs = _vary(((course.context, keys and keys.rows), (xs, restarts, keys and keys.times)), varying)
    # Under shard_map a weight's gradient must be summed over the shards, which is the transpose of this cast.
    cell, state = _vary((cell, state), varying)
    initial = None if restarts is None else cell.initial_state()

    def step(row: PyTree, state: PyTree, item: PyTree) -> tuple[PyTree, PyTree]:
        (context, row_keys), (x, restart, time) = row, item
        if restart is not None:
            state = jax.tree.map(lambda old, new: jnp.where(restart, jnp.asarray(new, old.dtype), old), state, initial)
        extras = keys.extras(row_keys, time) if keys else dict.fromkeys(KEYS)
        returned = call(cell, state, x, **extras, **({} if course.context is None else {"context": context}))
        new_state, y = _checked(type(cell).__name__, state, returned)
        return _vary((jax.tree.map(_widened, state, new_state), jax.tree.map(jnp.asarray, y)), varying)

    traced, state = _trace_until_stable(step, rows, state, inputs)
    reads, (new_state, ys) = [tuple(jax.tree.leaves(group)) for group in traced.arguments], traced.results
    writes = Results(tuple(jax.tree.leaves(new_state)), tuple(jax.tree.leaves(ys)))
    used = eq.read_by(traced.equations, writes.flat())
    constants = {var: jnp.asarray(value) for var, value in traced.constants.items() if var in used}
    loop = Loop(traced.equations, Operands(tuple(constants), *reads), writes, course.batch, course.steps)
    loop = loop.replace(reverse=course.reverse, time_major=course.time_major)
    arrays = (tuple(jax.tree.leaves(group)) for group in (rows, state, inputs))
    operands = Operands(tuple(constants.values()), *arrays)._replace(live=course.live)

    results = _last_outputs(loop, operands, run) if last else _all_outputs(loop, operands, run)
    state = jax.tree.unflatten(jax.tree.structure(state), results.state)
    if ends_restarted is not None:
        state = jax.tree.map(lambda a, new: select(~ends_restarted, a, jnp.asarray(new, a.dtype)[None]), state, initial)
    return state, jax.tree.unflatten(jax.tree.structure(ys), results.outputs)


def _all_outputs(loop: Loop, operands: Operands, run: Runner) -> Results:
    if loop.batch == 0 or loop.steps == 0:
        return Results(operands.state, tuple(eq.zeros(atom, loop.batch, loop.steps) for atom in loop.writes.outputs))
    return run(loop, operands)


def _last_outputs(loop: Loop, operands: Operands, run: Runner) -> Results:
    """Carries the outputs as more state, so that nothing is kept for each step."""
    outputs, count = loop.writes.outputs, len(operands.state)
    carried = loop.replace(
        reads=loop.reads._replace(state=(*loop.reads.state, *(eq.Var(atom.aval) for atom in outputs))),
        writes=Results((*loop.writes.state, *outputs), ()),
    )
    start = *operands.state, *(eq.zeros(atom, loop.batch) for atom in outputs)
    state = _all_outputs(carried, operands._replace(state=start), run).state
    return Results(state[:count], tuple(output[:, None] for output in state[count:]))


def _trace_until_stable(
    step: Callable[..., Any], rows: PyTree, state: PyTree, inputs: PyTree
) -> tuple[eq.Traced, PyTree]:
    """Traces `step`, widening the state until its type is the one that the step returns."""
    while True:
        traced = eq.trace(step, _example(rows, 1), _example(state, 1), _example(inputs, 2))
        returned = traced.results[0]
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(returned), strict=True)
        if all(array.dtype == atom.aval.dtype and not jax.typeof(array).weak_type for array, atom in pairs):
            return traced, state
        state = jax.tree.map(lambda array, atom: _as_type(array, atom.aval.dtype), state, returned)


def _example(tree: PyTree, axes: int) -> PyTree:
    def one(array: jax.Array) -> jax.ShapeDtypeStruct:
        return eq.abstract(jax.typeof(array), axes)

    return jax.tree.map(one, tree)


def _as_type(array: Any, dtype: Any) -> jax.Array:
    return array if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(array).astype(dtype)


def _widened(old: jax.Array, new: Any) -> jax.Array:
    return _as_type(new, old.dtype if old.dtype == jax.typeof(new).dtype else weights.promoted(old, new))


def _checked(name: str, state: PyTree, returned: Any) -> tuple[PyTree, PyTree]:
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise TypeError(f"{name} must return a pair (new_state, output), but returned {describe(returned)}.")
    new_state, y = returned
    if not alike(state, new_state):
        raise ValueError(
            f"{name} must return a state like the one it is given, but was given {describe(state)} and returned "
            f"{describe(new_state)}. Return (new_state, output) in that order, and have initial_state() match it."
        )
    return new_state, y


def alike(one: PyTree, other: PyTree) -> bool:
    """Whether two pytrees have one structure and equal shapes."""
    shapes = [(jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (one, other)]
    return shapes[0] == shapes[1]


def describe(tree: PyTree) -> str:
    """The structure of `tree`, with each array's shape in its place."""
    return str(jax.tree.map(lambda leaf: f"shape {jnp.shape(leaf)}", tree)).replace("'", "")


def _varying_axes(tree: PyTree) -> frozenset[Any]:
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)))


def _vary(tree: PyTree, axes: frozenset[Any]) -> PyTree:
    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(axes - jax.typeof(leaf).manual_axis_type.varying)
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if axes else tree
