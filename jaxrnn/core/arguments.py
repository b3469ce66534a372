"""Checking what a caller passed, and bringing it to one batch axis followed by one time axis."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn import indices, masks
from jaxrnn.cell import Cell, PyTree, check_layer
from jaxrnn.core.course import Course, Keys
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


@dataclasses.dataclass(frozen=True)
class Layout:
    """The caller's axes. `steps` is None for `step`, whose arrays have no time axis."""

    batch: tuple[int, ...]
    steps: int | None
    time_major: bool

    @property
    def leading(self) -> tuple[int, ...]:
        if self.steps is None:
            return self.batch
        return (self.steps, *self.batch) if self.time_major else (*self.batch, self.steps)

    @property
    def sizes(self) -> tuple[int, int]:
        return math.prod(self.batch), 1 if self.steps is None else self.steps

    @property
    def is_swapped(self) -> bool:
        """Whether time comes first in memory. One row has no order, and XLA would copy it to exchange its axes."""
        return self.time_major and self.sizes[0] != 1

    def rows_in(self, array: jax.Array) -> jax.Array:
        return array.reshape(self.sizes[0], *array.shape[len(self.batch) :])

    def rows_out(self, array: jax.Array) -> jax.Array:
        return array.reshape((*self.batch, *array.shape[1:]))

    def steps_in(self, array: jax.Array) -> jax.Array:
        features = array.shape[len(self.leading) :]
        if self.is_swapped:
            return array.reshape(*self.sizes[::-1], *features).swapaxes(0, 1)
        return array.reshape(*self.sizes, *features)

    def steps_out(self, array: jax.Array) -> jax.Array:
        return (array.swapaxes(0, 1) if self.is_swapped else array).reshape((*self.leading, *array.shape[2:]))


def check_values(layer: Cell, given: Given, timed: bool, time_major: bool) -> Given:
    """The checks that need concrete values, and so come before `jit`. Lists of numbers become arrays."""
    if not isinstance(layer, Cell):
        check_layer(layer, "layer")
    xs, _, lengths, mask, resets, _, _ = given
    if lengths is None and mask is None and resets is None:
        layer.check_inputs(xs, lambda: np.array(True))
        return given
    lengths, mask, resets = map(_listed_as_array, (lengths, mask, resets))
    given = given._replace(lengths=lengths, mask=mask, resets=resets)
    for name, flags in ("mask", mask), ("resets", resets):
        if flags is not None:
            masks.check_flags(name, flags)
    if lengths is not None and indices.is_concrete(lengths):
        masks.check_lengths(lengths, find_layout(layer, xs, timed, time_major).sizes[1])

    def real() -> np.ndarray:
        layout = find_layout(layer, xs, timed, time_major)
        _check_shapes(layout, given)
        marked = np.ones(layout.leading, bool) if mask is None else np.asarray(mask, bool)
        if lengths is not None:
            within = np.arange(layout.sizes[1]) < np.asarray(lengths)[..., None]
            marked = marked & (np.moveaxis(within, -1, 0) if time_major else within)
        return marked.reshape(marked.shape + (1,) * (np.ndim(xs) - marked.ndim))

    if indices.is_concrete((lengths, mask)):
        layer.check_inputs(xs, real)
    return given


def _listed_as_array(value: Any) -> Any:
    if not isinstance(value, list | tuple | range):
        return value
    return np.asarray(value) if indices.is_concrete(value) else jnp.asarray(value)


def find_layout(layer: Cell, xs: PyTree, timed: bool, time_major: bool) -> Layout:
    name, rank = "xs" if timed else "x", layer.input_rank
    if rank is None:
        raise ValueError(
            "This model begins with a plain function, so the rank of one step's input is unknown. "
            "State it, as in Stack(layers, input_rank=1)."
        )
    try:
        ranks = jax.tree.leaves(jax.tree.broadcast(rank, xs))
    except ValueError:
        raise ValueError(f"{name} must have the structure of the input_rank {rank}, but is {describe(xs)}.") from None
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(xs)]
    if not shapes or any(len(shape) < rank + timed for shape, rank in zip(shapes, ranks, strict=True)):
        axes = "a time axis and then " if timed else ""
        came = f"a list of {len(shapes)} values" if isinstance(xs, list) else describe(xs)
        raise ValueError(
            f"{name} must be arrays with {axes}the axes of one step's input, whose rank is {rank}, but is {came}. "
            "For one feature, add a last axis of size 1; for a list of numbers, use jnp.array."
        )
    leading, *others = (shape[: len(shape) - rank] for shape, rank in zip(shapes, ranks, strict=True))
    if any(other != leading for other in others):
        raise ValueError(
            f"All arrays in {name} must agree on the batch and time axes, but {name} is {describe(xs)} and the "
            f"input_rank is {rank}. Pad sequences to one array, or give the layer an input_rank for each part."
        )
    if not timed:
        return Layout(leading, None, False)
    return Layout(leading[1:], leading[0], True) if time_major else Layout(leading[:-1], leading[-1], False)


def _check_shapes(layout: Layout, given: Given) -> None:
    for name, shape in ("lengths", layout.batch), ("mask", layout.leading), ("resets", layout.leading):
        value = getattr(given, name)
        if value is not None and jnp.shape(value) != shape:
            axes = "batch" if shape == layout.batch else "batch and time"
            raise ValueError(
                f"{name} must have the {axes} axes of the input, {shape}, but has shape {jnp.shape(value)}. "
                "Check time_major and the layer's input_rank."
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
    valid: jax.Array | None  # the rows whose length is in range


def normalised(layer: Cell, given: Given, layout: Layout, reverse: bool) -> Batch:
    _check_shapes(layout, given)
    batch, steps = layout.sizes
    live, resets = (
        None if a is None else layout.steps_in(jnp.asarray(a).astype(bool)) for a in (given.mask, given.resets)
    )
    valid = None
    if given.lengths is not None:
        lengths = layout.rows_in(masks.as_lengths(given.lengths))
        valid, within = indices.in_range(lengths, steps + 1), masks.length_mask(lengths, steps)
        live, resets = within if live is None else live & within, None if resets is None else resets & within
    keys = None if given.key is None else Keys.split(_as_key(given.key), batch, steps)
    context = jax.tree.map(layout.rows_in, given.context)
    edges = None if resets is None else (resets, jnp.concatenate([resets[:, 1:], jnp.zeros_like(resets[:, :1])], 1))
    course = Course(live, edges, context, keys, batch, steps, given.mask is not None, reverse, layout.is_swapped)
    state = jax.tree.map(layout.rows_in, starting_state(layer, layout.batch, given.state))
    return Batch(state, jax.tree.map(layout.steps_in, given.xs), course, valid)


def _as_key(key: Any) -> jax.Array:
    key = jnp.asarray(key)
    if key.dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"key must be one key, as from jax.random.key(seed), but is {key.dtype} of shape {key.shape}.")
    return key
