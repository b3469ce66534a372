"""The gated recurrent unit."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from jaxrnn import weights
from jaxrnn.cell import Cell, static


class GRU(Cell):
    """The GRU of Cho et al. (2014), with gates in the order r, z, n.

        r, z = sigmoid(x U + b + h W)
        n = tanh(x U + b + r * (h W + candidate_bias))    with `reset_after`, as in torch
        n = tanh(x U + b + (r * h) W)                     without, as in the paper
        h' = (1 - z) n + z h

    The state and the output are both h.

    >>> cell = jaxrnn.GRU.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 3H")
    state_weight: jax.Array = weights.shaped("H, 3H")
    bias: jax.Array | None = weights.shaped("3H", default=None)
    candidate_bias: jax.Array | None = weights.shaped("H", default=None)  # only with `reset_after`
    reset_after: bool = static(default=True)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        reset_after: bool = True,
        **options: Unpack[weights.Options],
    ) -> GRU:
        """Also takes the options of `LSTM.init`."""
        options = weights.settled(cls.__name__, options)
        drawn = weights.draw_cell(cls.__name__, key, 3, input_size, hidden_size, options)
        candidate_bias = jnp.zeros(hidden_size, options["dtype"]) if options["use_bias"] and reset_after else None
        return cls(*drawn, candidate_bias, reset_after)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(len(self.state_weight), weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cell, h, x, output_type = weights.prepared(self, state, x)
        x_r, x_z, x_n = jnp.split(weights.affine(x, cell.input_weight, cell.bias), 3)
        if self.reset_after:
            h_r, h_z, h_n = jnp.split(h @ cell.state_weight, 3)
            recalled = sigmoid(x_r + h_r) * (h_n if cell.candidate_bias is None else h_n + cell.candidate_bias)
        else:
            if self.candidate_bias is not None:
                raise ValueError("A GRU without reset_after has no candidate_bias: add it to the last third of bias.")
            gate_weight, candidate_weight = jnp.split(cell.state_weight, [2 * len(h)], axis=1)
            h_r, h_z = jnp.split(h @ gate_weight, 2)
            recalled = (sigmoid(x_r + h_r) * h) @ candidate_weight
        z = sigmoid(x_z + h_z)
        h = (1 - z) * jnp.tanh(x_n + recalled) + z * h
        return h, h.astype(output_type)
