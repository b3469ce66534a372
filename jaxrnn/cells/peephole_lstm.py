"""An LSTM whose gates see its memory."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxrnn import weights
from jaxrnn.cell import Cell
from jaxrnn.cells.lstm import LSTMState, empty_state, open_forget_gate, remember, reveal


class PeepholeLSTM(Cell):
    """The LSTM of Gers and Schmidhuber (2000), "Recurrent nets that time and count".

        i, f, g, o = x U + h W + b
        c' = sigmoid(f + p_f c) c + sigmoid(i + p_i c) tanh(g)
        h' = sigmoid(o + p_o c') tanh(c')

    The state is `LSTMState(h, c)` and the output is h.

    >>> cell = jaxrnn.PeepholeLSTM.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.c.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 4H")
    state_weight: jax.Array = weights.shaped("H, 4H")
    bias: jax.Array | None = weights.shaped("4H")
    peephole_weight: jax.Array = weights.shaped("3H")  # for i, f, o

    @classmethod
    def init(
        cls, key: jax.Array, input_size: int, hidden_size: int, **options: Unpack[weights.Options]
    ) -> PeepholeLSTM:
        """Takes the options of `LSTM.init`. The peepholes start at zero, so that it begins as an LSTM."""
        options = weights.settled(cls.__name__, options, bias_init=open_forget_gate)
        drawn = weights.draw_cell(cls.__name__, key, 4, input_size, hidden_size, options)
        return cls(*drawn, jnp.zeros(3 * hidden_size, options["dtype"]))

    def initial_state(self) -> LSTMState:
        return empty_state(self, len(self.state_weight), len(self.state_weight))

    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        cell, (h, c), x, output_type = weights.prepared(self, state, x)
        i, f, g, o = jnp.split(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight, 4)
        p_i, p_f, p_o = jnp.split(cell.peephole_weight, 3)
        c = remember(c, i + p_i * c, f + p_f * c, g)
        h = reveal(c, o + p_o * c)
        return LSTMState(h, c), h.astype(output_type)
