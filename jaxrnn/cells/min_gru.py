"""The minimal GRU."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jaxrnn import weights
from jaxrnn.cell import Cell


class MinGRU(Cell):
    """The minGRU of Feng et al. (2024), "Were RNNs all we needed?", with gates in the order z, n.

        z, n = x U + b
        h' = (1 - sigmoid(z)) h + sigmoid(z) n

    The gates do not see the state, so the recurrence is linear. The state and the output are both h.

    >>> cell = jaxrnn.MinGRU.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 2H")
    bias: jax.Array | None = weights.shaped("2H", default=None)

    @classmethod
    def init(cls, key: jax.Array, input_size: int, hidden_size: int, **options: Unpack[weights.Options]) -> MinGRU:
        """Takes `use_bias`, `dtype`, `input_init` and `bias_init`."""
        options = weights.settled(cls.__name__, options, state_init=None)
        input_weight, _, bias = weights.draw_cell(cls.__name__, key, 2, input_size, hidden_size, options)
        return cls(input_weight, bias)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(self.input_weight.shape[1] // 2, weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cell, h, x, output_type = weights.prepared(self, state, x)
        z, n = jnp.split(weights.affine(x, cell.input_weight, cell.bias), 2)
        h = h + sigmoid(z) * (n - h)  # 1 - sigmoid(z) would round a long time constant away
        return h, h.astype(output_type)
