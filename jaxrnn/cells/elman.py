"""The Elman network."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn import weights
from jaxrnn.cell import Cell, static


class Elman(Cell):
    """h' = activation(x U + h W + b), from Elman (1990), "Finding structure in time".

    The state and the output are both h.

    >>> cell = jaxrnn.Elman.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array  # (in, H)
    state_weight: jax.Array  # (H, H)
    bias: jax.Array | None = None  # (H,)
    activation: Callable[[jax.Array], jax.Array] = static(default=jnp.tanh)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        input_init: weights.Initializer = weights.GLOROT,
        state_init: weights.Initializer = weights.ORTHOGONAL,
        bias_init: weights.Initializer = weights.ZEROS,
    ) -> Elman:
        initializers = input_init, state_init, bias_init if use_bias else None
        return cls(*weights.draw_gates(cls.__name__, key, 1, input_size, hidden_size, initializers, dtype), activation)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(len(self.state_weight), weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights.check_input(self, x, self.input_weight)
        output_type = weights.promoted(self, x)
        cell, h, x = weights.cast((self, state, x), weights.widened(self, state, x))
        h = self.activation(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight)
        return h, h.astype(output_type)
