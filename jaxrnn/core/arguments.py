"""Checking what a caller passed, and bringing it to one batch axis followed by one time axis."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import indices, masks
from jaxrnn.cell import Cell, PyTree, check_layer
from jaxrnn.checks import as_array, as_key, shown
from jaxrnn.core.course import Course, Keys
from jaxrnn.core.layout import Layout, find_layout
from jaxrnn.core.tracing import alike, describe


class Given(NamedTuple):
    """The array arguments of `scan`, as they came."""

    xs: PyTree
    state: PyTree = None
    lengths: Any = None
    mask: Any = None
    resets: Any = None
    context: PyTree = None
    key: Any = None


def check_values(layer: Cell, given: Given, timed: bool, time_major: bool) -> Given:
    """The checks that need concrete values, and so come before `jit`. Lengths and flags become arrays."""
    try:
        return _check_values(layer, given, timed, time_major)
    except (AttributeError, TypeError):
        check_kinds(layer, given)
        raise


def check_kinds(layer: Cell, given: Given) -> None:
    """Raises for what is no layer, array or key. It is too slow for every call, so it explains one that has failed."""
    check_layer(layer, "layer")
    if given.key is not None:
        as_key(given.key)
    for name in "xs", "state", "context":
        for path, leaf in jax.tree.leaves_with_path(getattr(given, name)):
            is_numeric = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "USOMm"
            if not is_numeric and not isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | int | float | complex):
                place = name + jax.tree_util.keystr(path)
                raise TypeError(
                    f"{place} must be a JAX or NumPy array of numbers, but is {shown(leaf)}. "
                    "Convert a tensor or a table with np.asarray, and text with a Vocabulary."
                )


def _check_values(layer: Cell, given: Given, timed: bool, time_major: bool) -> Given:
    if not isinstance(layer, Cell):
        check_layer(layer, "layer")
    xs, state, lengths, mask, resets, context, _ = given
    if lengths is not None or mask is not None or resets is not None:
        named = ("lengths", lengths), ("mask", mask), ("resets", resets)
        lengths, mask, resets = (None if value is None else as_array(name, value) for name, value in named)
        given = given._replace(lengths=lengths, mask=mask, resets=resets)
        for name, flags in ("mask", mask), ("resets", resets):
            if flags is not None:
                masks.check_flags(name, flags)
        if lengths is not None and indices.is_concrete(lengths):
            masks.check_lengths(lengths, find_layout(layer, xs, timed, time_major).sizes[1])
        if not indices.is_concrete((lengths, mask)):
            return given

    def real() -> np.ndarray:
        layout = find_layout(layer, xs, timed, time_major)
        check_shapes(layout, given)
        marked = np.ones(layout.leading, bool) if mask is None else np.asarray(mask, bool)
        if lengths is not None:
            within = np.arange(layout.sizes[1]) < np.asarray(lengths)[..., None]
            marked = marked & (np.moveaxis(within, -1, 0) if time_major else within)
        return marked.reshape(marked.shape + (1,) * (min(map(np.ndim, jax.tree.leaves(xs))) - marked.ndim))

    layer.check_inputs(xs, real)
    for leaf in jax.tree.leaves(xs):
        indices.check_fits("xs", leaf, real)
    for leaf in jax.tree.leaves((state, context)):
        indices.check_fits("state and context", leaf)
    return given


def with_zero_padding(layer: Cell, given: Given, timed: bool, time_major: bool) -> Given:
    """For `jax.debug_nans`, which looks at every value that a gradient saves, whereas padding may hold anything."""
    layout, xs = find_layout(layer, given.xs, timed, time_major), given.xs
    check_shapes(layout, given)
    flags = [] if given.mask is None else [jnp.asarray(given.mask).astype(bool)]
    if given.lengths is not None:
        flags.append(masks.length_mask(given.lengths, layout.sizes[1], time_major=time_major))
    for real in flags:
        xs = jax.tree.map(functools.partial(masks.select, real, other=None), xs)
    return given._replace(xs=xs)


def check_shapes(layout: Layout, given: Given) -> None:
    for name, shape in ("lengths", layout.batch), ("mask", layout.leading), ("resets", layout.leading):
        value = getattr(given, name)
        if value is not None and jnp.shape(value) != shape:
            axes = "batch" if shape == layout.batch else "batch and time"
            raise ValueError(
                f"{name} must have the {axes} axes of the input, {shape}, but has shape {jnp.shape(value)}. "
                "lengths counts each row's steps and mask flags each step. Check time_major and the input_rank."
            )
    for path, leaf in jax.tree.leaves_with_path(given.context):
        if jnp.shape(leaf)[: len(layout.batch)] != layout.batch:
            raise ValueError(
                f"context{jax.tree_util.keystr(path)} must lead with the batch axes {layout.batch}, but has shape "
                f"{jnp.shape(leaf)}. What all rows share belongs in the layer."
            )


def starting_state(layer: Cell, batch: tuple[int, ...], given: PyTree = None) -> PyTree:
    """`given`, checked, or else the layer's initial state for each row."""
    initial = jax.tree.map(lambda leaf: jax.lax.broadcast(jnp.asarray(leaf), batch), layer.initial_state())
    if given is None:
        return initial
    if not alike(given, initial):
        raise ValueError(
            f"state must be {describe(initial)} for this layer and the batch axes {batch}, but is {describe(given)}. "
            "Start from jaxrnn.initial_state(layer, batch_shape), or from a state that scan returned."
        )
    return given


class Batch(NamedTuple):
    """The arguments in the form that layers are run on."""

    state: PyTree
    xs: PyTree
    course: Course
    valid: jax.Array | None  # the rows whose length is in range, and whose flags are 0 or 1


def normalised(layer: Cell, given: Given, layout: Layout, reverse: bool) -> Batch:
    check_shapes(layout, given)
    batch, steps = layout.sizes
    live, resets = (
        None if a is None else layout.steps_in(jnp.asarray(a).astype(bool)) for a in (given.mask, given.resets)
    )
    flags = (masks.are_flags(a) for a in (given.mask, given.resets) if a is not None)
    sound = [layout.steps_in(a).all(1) for a in flags if a is not None]
    if given.lengths is not None:
        lengths = layout.rows_in(masks.as_lengths(given.lengths))
        sound.append(indices.in_range(lengths, steps + 1))
        within = masks.length_mask(lengths, steps)
        live, resets = within if live is None else live & within, None if resets is None else resets & within
    keys = None if given.key is None else Keys.split(as_key(given.key), batch, steps)
    context = jax.tree.map(layout.rows_in, given.context)
    edges = None if resets is None else (resets, jnp.concatenate([resets[:, 1:], jnp.zeros_like(resets[:, :1])], 1))
    course = Course(live, edges, context, keys, batch, steps, given.mask is not None, reverse, layout.is_swapped)
    state = jax.tree.map(layout.rows_in, starting_state(layer, layout.batch, given.state))
    valid = functools.reduce(jnp.logical_and, sound) if sound else None
    return Batch(state, jax.tree.map(layout.steps_in, given.xs), course, valid)
