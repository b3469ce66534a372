"""Which axes of a caller's arrays are the batch and the time, and moving them to [batch, time] and back."""

from __future__ import annotations

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxrnn.cell import Cell, PyTree
from jaxrnn.checks import check_count
from jaxrnn.core.tracing import describe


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


def find_layout(layer: Cell, xs: PyTree, timed: bool, time_major: bool) -> Layout:
    name, rank = "xs" if timed else "x", layer.input_rank
    if rank is None:
        raise ValueError(
            "This model begins with a plain function, so the rank of one step's input is unknown. "
            "State it, as in Stack(layers, input_rank=1)."
        )
    for part in jax.tree.leaves(rank, is_leaf=lambda node: isinstance(node, Cell)):
        check_count("input_rank", part, 0)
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
            f"input_rank is {rank}. Pad sequences to one array, take one part of a pair that scan or pad returned, "
            "or give the layer an input_rank for each part."
        )
    if not timed:
        return Layout(leading, None, False)
    return Layout(leading[1:], leading[0], True) if time_major else Layout(leading[:-1], leading[-1], False)
