"""Running a model on its own outputs: `rollout`, and the loop that decoding shares with it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxrnn
from jaxrnn import masks
from jaxrnn.cell import Cell, PyTree
from jaxrnn.checks import as_key, check_count
from jaxrnn.core import arguments
from jaxrnn.core.layout import find_layout
from jaxrnn.signatures import check_signature


class Turn(NamedTuple):
    """What passes from one step of the loop to the next."""

    state: PyTree
    x: PyTree  # the input that the model has yet to read
    memory: PyTree = None  # whatever else the caller keeps


def rollout(
    model: Cell,
    xs: PyTree,
    steps: int,
    *,
    lengths: ArrayLike | None = None,
    state: PyTree = None,
    context: PyTree = None,
    feed: Callable[..., PyTree] | None = None,
    known: PyTree = None,
    key: jax.Array | None = None,
) -> tuple[PyTree, PyTree]:
    """Reads `xs`, then feeds the model its own outputs. Returns `(state, predictions)`, and is differentiable.

    `predictions` is [*batch, steps, *features], and its first step is the output at each row's last
    real input. `state` has yet to read the last prediction, so a rollout from that goes on from here.

    Args:
        xs: [*batch, time, *features], with at least one real step in each row.
        feed: makes one example's next input from its output, as `feed(y)`, or `feed(y, known_t)`.
        known: [*batch, steps, ...], what is known in advance about each predicted step, such as its hour.
        key: turns on dropout, with new masks at each predicted step.

    >>> double = jaxrnn.Linear(jnp.array([[2.0]]))
    >>> jaxrnn.rollout(double, jnp.array([[5.0], [1.0]]), 3)[1].ravel().tolist()
    [2.0, 4.0, 8.0]
    """
    steps = check_count("steps", steps, 0)
    if known is not None and feed is None:
        raise ValueError("known needs feed(y, known_t), to say how an output and what is known make the next input.")
    if feed is not None:
        check_signature("feed", feed, *(["y"] if known is None else ["y", "known_t"]))
    key = None if key is None else as_key(key)
    lengths = checked_lengths(model, xs, lengths, state, context, "Each row needs an input to start from.")
    return _rollout(model, xs, lengths, state, context, known, key, steps, feed)


@functools.partial(jax.jit, static_argnames=("steps", "feed"))
def _rollout(
    model: Cell,
    xs: PyTree,
    lengths: jax.Array,
    state: PyTree,
    context: PyTree,
    known: PyTree,
    key: jax.Array | None,
    steps: int,
    feed: Callable[..., PyTree] | None,
) -> tuple[PyTree, PyTree]:
    axis, xs = lengths.ndim, jax.tree.map(_with_room, xs)
    for leaf in jax.tree.leaves(known):
        if leaf.shape[: axis + 1] != (*lengths.shape, steps):
            raise ValueError(f"known must lead with [*batch, steps], {(*lengths.shape, steps)}, but is {leaf.shape}.")
    next_input: Any = feed or (lambda y: y)
    for _ in range(axis):
        next_input = jax.vmap(next_input)

    def choose(turn: Turn, y: PyTree, known: PyTree) -> tuple[Turn, PyTree]:
        x = next_input(y) if known is None else next_input(y, known)
        wanted, got = (jax.tree.map(lambda leaf: leaf.shape[axis:], tree) for tree in (turn.x, x))
        if wanted != got:
            raise ValueError(
                f"rollout feeds each output back as an input, whose shape is {wanted}, but got {got}. "
                "Give the model an output of that shape, or pass a feed that makes one."
            )
        return turn._replace(x=jax.tree.map(_as_fed, x, turn.x)), y

    reading_key, key = (None, None) if key is None else jax.random.split(key)
    turn = read_prompt(model, xs, lengths, state, context, reading_key)
    known = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, axis, 0), known)
    turn, ys = feed_back(model, turn, choose, steps, known, context, key)
    return turn.state, jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), ys)


def _with_room(x: jax.Array) -> jax.Array:
    """Narrow integers as int32, so that an id that is fed back does not wrap round."""
    return x.astype(jnp.int32) if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize < 4 else x


def _as_fed(new: jax.Array, old: jax.Array) -> jax.Array:
    is_rounded = jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(old.dtype, jnp.inexact)
    if is_rounded or (old.dtype == bool and new.dtype != bool):
        raise TypeError(f"rollout would round {new.dtype} outputs to fit xs, which is {old.dtype}. Pass xs as floats.")
    return new.astype(old.dtype)


def checked_lengths(
    model: Cell, xs: PyTree, lengths: ArrayLike | None, state: PyTree, context: PyTree, if_empty: str | None
) -> jax.Array:
    """Each row's length, after the checks of `scan`. `if_empty` is the fix for an empty row, if that is wrong."""
    given = arguments.Given(xs, state, lengths, context=context)
    arguments.check_kinds(model, given)
    given, layout = arguments.check_values(model, given, True, False), find_layout(model, xs, True, False)
    arguments.check_shapes(layout, given)
    rows = np.full(layout.batch, layout.steps) if lengths is None else given.lengths
    if if_empty and not isinstance(rows, jax.core.Tracer) and not np.asarray(rows).all():
        raise ValueError(f"A row has length 0. {if_empty}")
    return masks.as_lengths(rows)


def read_prompt(
    model: Cell, xs: PyTree, lengths: jax.Array, state: PyTree, context: PyTree, key: jax.Array | None = None
) -> Turn:
    """Reads all but each row's last input, which is left for the loop, so that no output need be kept."""
    axis = lengths.ndim
    earlier = jax.tree.map(lambda leaf: jax.lax.slice_in_dim(leaf, 0, -1, axis=axis), xs)
    state, _ = jaxrnn.scan(model, earlier, lengths=lengths - 1, state=state, context=context, key=key)

    def last(leaf: jax.Array) -> jax.Array:
        index = jnp.where(lengths > 0, lengths - 1, leaf.shape[axis])  # out of range, which gives NaN or a bad id
        return jnp.take_along_axis(leaf, jnp.expand_dims(index, range(axis, leaf.ndim)), axis).squeeze(axis)

    return Turn(state, jax.tree.map(last, xs))


def feed_back(
    model: Cell,
    turn: Turn,
    choose: Callable[[Turn, PyTree, PyTree], tuple[Turn, PyTree]],
    steps: int,
    items: PyTree,
    context: PyTree,
    key: jax.Array | None = None,
    done: Callable[[Turn], jax.Array] | None = None,
) -> tuple[Turn, PyTree]:
    """Steps the model, then calls `choose(turn, output, item) -> (turn, result)`, for each of `items`.

    Results are stacked with time first. A row that is `done` holds its state, and once all are, the
    remaining steps are skipped and their results are zero.
    """

    def advance(turn: Turn, item_and_key: tuple[PyTree, jax.Array | None]) -> tuple[Turn, PyTree]:
        item, key = item_and_key
        mask = None if done is None else ~done(turn)
        state, y = jaxrnn.step(model, turn.x, state=turn.state, mask=mask, context=context, key=key)
        return choose(turn._replace(state=state), y, item)

    def skip(turn: Turn, item_and_key: PyTree) -> tuple[Turn, PyTree]:
        return turn, jax.tree.map(jnp.zeros_like, jax.eval_shape(advance, turn, item_and_key)[1])

    def body(turn: Turn, item_and_key: PyTree) -> tuple[Turn, PyTree]:
        if done is None:
            return advance(turn, item_and_key)
        return jax.lax.cond(done(turn).all(), skip, advance, turn, item_and_key)

    return jax.lax.scan(body, turn, (items, None if key is None else jax.random.split(key, steps)), length=steps)
