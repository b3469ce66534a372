"""The minimal LSTM."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid

from jaxrnn import weights
from jaxrnn.cell import Cell


class MinLSTM(Cell):
    """The minLSTM of Feng et al. (2024), "Were RNNs all we needed?", with gates in the order i, f, g.

        i, f, g = x U + b
        h' = (sigmoid(f) h + sigmoid(i) g) / (sigmoid(f) + sigmoid(i))

    The gates do not see the state, so the recurrence is linear. The state and the output are both h.

    >>> cell = jaxrnn.MinLSTM.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 3H")
    bias: jax.Array | None = weights.shaped("3H", default=None)

    @classmethod
    def init(cls, key: jax.Array, input_size: int, hidden_size: int, **options: Unpack[weights.Options]) -> MinLSTM:
        """Takes `use_bias`, `dtype`, `input_init` and `bias_init`."""
        options = weights.settled(cls.__name__, options, state_init=None)
        input_weight, _, bias = weights.draw_cell(cls.__name__, key, 3, input_size, hidden_size, options)
        return cls(input_weight, bias)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(self.input_weight.shape[1] // 3, weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cell, h, x, output_type = weights.prepared(self, state, x)
        i, f, g = jnp.split(weights.affine(x, cell.input_weight, cell.bias), 3)
        share = sigmoid(log_sigmoid(i) - log_sigmoid(f))  # the plain ratio is 0 / 0 when both gates shut
        h = h + share * (g - h)
        return h, h.astype(output_type)
