"""A loop run as it is written, with `vmap` and `lax.scan`: the meaning of padding, for every back end.

A masked step is computed and then discarded. Discarding is enough for values and for forward mode, but
reverse mode would multiply the step's derivative by zero, and that derivative may be NaN. With `guard`,
a masked step therefore repeats a real step of the same row, cut off from every gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.masks import select
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Arrays, Loop, Operands, Results


def run(loop: Loop, operands: Operands, *, guard: bool, scan: Callable[..., Any] = jax.lax.scan) -> Results:
    """The results of a loop that has no totals."""
    weights, rows, start, inputs, live = operands
    guard = guard and live is not None
    spare_state = start
    if guard:
        weights, rows = guard_weights(weights, live), _lend_to_empty_rows(rows, live)
        inputs = _repeat_first_step(inputs, live, loop.reverse)
        spare_state = jax.lax.stop_gradient(_lend_to_empty_rows(start, live))

    def one(rows: Arrays, state: Arrays, inputs: Arrays) -> Results:
        known = loop.bound(Operands(weights, rows, state, inputs))
        return loop.results(eq.evaluate(loop.equations, known, loop.writes.flat()))

    batched = jax.vmap(one, axis_size=loop.batch)

    def step(state: Arrays, item: tuple[Arrays, jax.Array | None]) -> tuple[Arrays, Arrays]:
        inputs, live = item
        new_state, outputs, _ = batched(rows, _choose(live, state, spare_state) if guard else state, inputs)
        return _choose(live, new_state, state), _choose(live, outputs)

    items = swap((inputs, live))
    if loop.steps == 1:
        state, outputs = step(start, jax.tree.map(lambda array: array[0], items))
        return Results(state, tuple(output[:, None] for output in outputs))
    if not start and not any(equation.effects for equation in loop.equations):
        if loop.time_major:
            outputs = swap(jax.vmap(lambda inputs: batched(rows, (), inputs).outputs, axis_size=loop.steps)(items[0]))
        else:
            in_time = jax.vmap(one, (None, None, 0), axis_size=loop.steps)
            outputs = jax.vmap(in_time, axis_size=loop.batch)(rows, (), inputs).outputs
        return Results((), _choose(live, outputs))
    clock = jnp.zeros((loop.steps, 0))  # gives the length even without inputs; `length` could not be symbolic
    state, outputs = scan(lambda state, item: step(state, item[0]), start, (items, clock), reverse=loop.reverse)
    return Results(state, swap(outputs))


def swap(tree: Any) -> Any:
    """Exchanges the batch and time axes."""
    return jax.tree.map(lambda array: jnp.swapaxes(array, 0, 1), tree)


def guard_weights(weights: Arrays, live: jax.Array) -> Arrays:
    """Stops the gradient of `weights` if no step at all is real."""

    def guarded(weight: jax.Array) -> jax.Array:
        keeps_type = jax.typeof(live).manual_axis_type.varying <= jax.typeof(weight).manual_axis_type.varying
        return jnp.where(live.any(), weight, jax.lax.stop_gradient(weight)) if keeps_type else weight

    return tuple(guarded(weight) if eq.is_inexact(weight) else weight for weight in weights)


def _choose(mask: jax.Array | None, chosen: Arrays, others: Iterable[Any] | None = None) -> Arrays:
    if mask is None:
        return chosen
    return tuple(select(mask, *pair) for pair in zip(chosen, others or [None] * len(chosen), strict=True))


def _lend_to_empty_rows(rows: Arrays, live: jax.Array) -> Arrays:
    occupied = live.any(1)
    numbers = jax.lax.iota(jnp.int32, occupied.shape[0])
    lender = numbers == jnp.where(occupied, numbers, -1).max()

    def lend(array: jax.Array) -> jax.Array:
        if jnp.issubdtype(array.dtype, jax.dtypes.extended):
            return array
        # A masked sum, since indexing a sharded batch would gather all of it.
        loan = select(lender, jax.lax.stop_gradient(array), None).sum(0, keepdims=True).astype(array.dtype)
        return select(occupied, array, loan)

    return tuple(map(lend, rows))


def first_live(array: jax.Array, live: jax.Array, reverse: bool) -> jax.Array:
    """Each row's entry at the live step that is read first; any entry for a row that has none."""
    first = live.shape[1] - 1 - live[:, ::-1].argmax(1) if reverse else live.argmax(1)
    return jax.vmap(lambda row, time: row[time])(array, first)


def _repeat_first_step(inputs: Arrays, live: jax.Array, reverse: bool) -> Arrays:
    spares = _lend_to_empty_rows(tuple(first_live(array, live, reverse) for array in inputs), live)
    return _choose(live, inputs, [jax.lax.stop_gradient(spare)[:, None] for spare in spares])
