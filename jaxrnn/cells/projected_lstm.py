"""An LSTM with a large memory and a small output."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxrnn import weights
from jaxrnn.cell import Cell
from jaxrnn.cells.lstm import LSTMState, empty_state, open_forget_gate, remember, reveal


class ProjectedLSTM(Cell):
    """The LSTMP of Sak et al. (2014), without peepholes, as torch's LSTM with `proj_size`.

        i, f, g, o = x U + h W + b
        c' = sigmoid(f) c + sigmoid(i) tanh(g)
        h' = (sigmoid(o) tanh(c')) P

    The state is `LSTMState(h, c)`; c has `hidden_size` entries, and h, the output, has `output_size`.

    >>> cell = jaxrnn.ProjectedLSTM.init(jax.random.key(0), 3, 8, output_size=4)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.c.shape, ys.shape
    ((2, 8), (2, 5, 4))
    """

    input_weight: jax.Array = weights.shaped("in, 4H")
    state_weight: jax.Array = weights.shaped("out, 4H")
    bias: jax.Array | None = weights.shaped("4H")
    projection_weight: jax.Array = weights.shaped("H, out")

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        output_size: int,
        *,
        projection_init: weights.Initializer = weights.ORTHOGONAL,
        **options: Unpack[weights.Options],
    ) -> ProjectedLSTM:
        """Also takes the options of `LSTM.init`."""
        weights.check_sizes(cls.__name__, output_size=output_size)
        options = weights.settled(cls.__name__, options, bias_init=open_forget_gate)
        key, projection_key = weights.split(key)
        drawn = weights.draw_cell(cls.__name__, key, 4, input_size, hidden_size, options, (output_size, hidden_size))
        return cls(*drawn, weights.draw(projection_init, projection_key, (hidden_size, output_size), options["dtype"]))

    @property
    def output_size(self) -> int:
        return len(self.state_weight)

    def initial_state(self) -> LSTMState:
        return empty_state(self, self.output_size, len(self.projection_weight))

    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        cell, (h, c), x, output_type = weights.prepared(self, state, x)
        i, f, g, o = jnp.split(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight, 4)
        c = remember(c, i, f, g)
        h = reveal(c, o) @ cell.projection_weight
        return LSTMState(h, c), h.astype(output_type)
