"""The Elman network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxrnn import checks, weights
from jaxrnn.cell import Cell, static


class Elman(Cell):
    """h' = activation(x U + h W + b), from Elman (1990), "Finding structure in time".

    The state and the output are both h.

    >>> cell = jaxrnn.Elman.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, H")
    state_weight: jax.Array = weights.shaped("H, H")
    bias: jax.Array | None = weights.shaped("H", default=None)
    activation: Callable[[jax.Array], jax.Array] = static(default=jnp.tanh)

    def __post_init__(self) -> None:
        checks.check_function("Elman's activation", self.activation, "jax.nn.relu")

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
        **options: Unpack[weights.Options],
    ) -> Elman:
        """Also takes `use_bias`, `dtype`, and the JAX initialisers `input_init`, `state_init` and `bias_init`."""
        options = weights.settled(cls.__name__, options)
        return cls(*weights.draw_cell(cls.__name__, key, 1, input_size, hidden_size, options), activation)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(len(self.state_weight), weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cell, h, x, output_type = weights.prepared(self, state, x)
        h = self.activation(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight)
        return h, h.astype(output_type)
