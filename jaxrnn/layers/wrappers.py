"""Layers that change what another layer outputs, and keep its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.cell import Cell, PyTree, call, nested
from jaxrnn.layers.functions import wrap_function


class Wrapper(Cell):
    """A layer with the input and the state of the layer `inner`."""

    @property
    def inner(self) -> Cell:
        raise NotImplementedError

    @property
    def input_rank(self) -> PyTree:
        return self.inner.input_rank

    def initial_state(self) -> PyTree:
        return self.inner.initial_state()

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        self.inner.check_inputs(xs, real)


class Residual(Wrapper):
    """y = x + layer(x), from He et al. (2016).

    >>> layer = jaxrnn.Residual(jaxrnn.Linear(jnp.eye(2)))
    >>> jaxrnn.step(layer, jnp.ones(2))[1].tolist()
    [2.0, 2.0]
    """

    layer: Cell = nested()

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", wrap_function(self.layer))

    @property
    def inner(self) -> Cell:
        return self.layer

    def __call__(self, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
        state, y = call(self.layer, state, x, **extras)
        return state, add_skip(x, y)


def add_skip(x: PyTree, y: PyTree) -> PyTree:
    """x + y for one step, never broadcast."""
    x_shapes, y_shapes = jax.tree.map(jnp.shape, x), jax.tree.map(jnp.shape, y)
    if x_shapes != y_shapes:
        raise ValueError(
            f"Residual adds a layer's input to its output, but their shapes are {x_shapes} and {y_shapes}. "
            "Make the sizes equal, with a Linear inside the Residual if need be."
        )
    return jax.tree.map(jnp.add, x, y)


class WithState(Wrapper):
    """Outputs `(y, state)`, so that `scan` returns the state after every step.

    >>> cell = jaxrnn.WithState(jaxrnn.LSTM.init(jax.random.key(0), 3, 8))
    >>> _, (ys, states) = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> states.c.shape
    (2, 5, 8)
    """

    cell: Cell = nested()

    @property
    def inner(self) -> Cell:
        return self.cell

    def __call__(self, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, tuple[PyTree, PyTree]]:
        state, y = call(self.cell, state, x, **extras)
        return state, (y, state)
