"""Running a one-directional model a block of steps at a time, so that its memory does not grow with the length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.cell import PyTree
from jaxrnn.core.course import Course
from jaxrnn.plan.direct import first_live

Run = Callable[[PyTree, PyTree, Course], tuple[PyTree, PyTree]]


def in_blocks(run: Run, state: PyTree, xs: PyTree, course: Course, size: int, last: bool) -> tuple[PyTree, PyTree]:
    """`run(state, xs, course)`, in blocks of `size` steps. With `last`, `run` returns one step, and so does this."""
    count = (course.steps - 1) // size
    odd = course.steps - count * size
    head, body = (slice(count * size, None), slice(count * size)) if course.reverse else (slice(odd), slice(odd, None))

    def block(state: PyTree, timed: Any, steps: int = size) -> tuple[PyTree, Any]:
        part = course.with_timed(timed[1], steps)
        state, ys = run(state, timed[0], part)
        return state, (ys, part.live.any(1, keepdims=True) if last and part.live is not None else None)

    def stacked(array: jax.Array) -> jax.Array:
        return array[:, body].reshape(course.batch, count, size, *array.shape[2:]).swapaxes(0, 1)

    def joined(first: jax.Array, rest: jax.Array) -> jax.Array:
        rest = jax.lax.collapse(rest.swapaxes(0, 1), 1, 3)
        return jnp.concatenate([rest, first] if course.reverse else [first, rest], axis=1)

    # The block that is read first takes the odd steps, and settles the state's type for the loop over the others.
    timed = xs, course.timed()
    state, first = block(state, jax.tree.map(lambda array: array[:, head], timed), odd)
    state, rest = jax.lax.scan(block, state, jax.tree.map(stacked, timed), reverse=course.reverse)
    ys, occupied = jax.tree.map(joined, first, rest)
    if last:
        occupied = jnp.ones((course.batch, count + 1), bool) if occupied is None else occupied
        ys = jax.tree.map(lambda y: first_live(y, occupied, not course.reverse)[:, None], ys)
    return state, ys
