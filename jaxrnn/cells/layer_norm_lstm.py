"""An LSTM with layer normalisation inside it."""

from __future__ import annotations

from typing import Unpack

import jax
import jax.numpy as jnp

from jaxrnn import checks, weights
from jaxrnn.cell import Cell, static
from jaxrnn.cells.lstm import LSTMState, empty_state, open_forget_gate, remember, reveal
from jaxrnn.layers.norm import EPSILON, normalised

# Normalising a constant vector multiplies its gradient by 1 / sqrt(epsilon). With no bias on the memory, inputs
# of zero would keep the state at zero, and a dozen such steps would overflow the gradient.
SMALL = jax.nn.initializers.normal(0.1)


class LayerNormLSTM(Cell):
    """The LSTM of Ba et al. (2016), "Layer normalization", with N(v) = (v - mean(v)) / sqrt(var(v) + epsilon).

        i, f, g, o = N(x U) input_scale + N(h W) state_scale + b
        c' = sigmoid(f) c + sigmoid(i) tanh(g)
        h' = sigmoid(o) tanh(N(c') memory_scale + memory_bias)

    The state is `LSTMState(h, c)` and the output is h.

    >>> cell = jaxrnn.LayerNormLSTM.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.c.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 4H")
    state_weight: jax.Array = weights.shaped("H, 4H")
    bias: jax.Array | None = weights.shaped("4H")
    input_scale: jax.Array = weights.shaped("4H")
    state_scale: jax.Array = weights.shaped("4H")
    memory_scale: jax.Array = weights.shaped("H")
    memory_bias: jax.Array | None = weights.shaped("H")
    epsilon: float = static(default=EPSILON)

    def __post_init__(self) -> None:
        checks.check_positive("LayerNormLSTM's epsilon", self.epsilon)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        epsilon: float = EPSILON,
        **options: Unpack[weights.Options],
    ) -> LayerNormLSTM:
        """Also takes the options of `LSTM.init`."""
        options = weights.settled(cls.__name__, options, bias_init=open_forget_gate)
        key, bias_key = weights.split(key)
        drawn = weights.draw_cell(cls.__name__, key, 4, input_size, hidden_size, options)
        input_scale, state_scale, memory_scale = (jnp.ones(n * hidden_size, options["dtype"]) for n in (4, 4, 1))
        memory_bias = weights.draw(SMALL, bias_key, (hidden_size,), options["dtype"]) if options["use_bias"] else None
        return cls(*drawn, input_scale, state_scale, memory_scale, memory_bias, epsilon)

    def initial_state(self) -> LSTMState:
        return empty_state(self, len(self.state_weight), len(self.state_weight))

    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        cell, (h, c), x, output_type = weights.prepared(self, state, x)
        from_input = normalised(x @ cell.input_weight, cell.input_scale, cell.bias, self.epsilon)
        from_state = normalised(h @ cell.state_weight, cell.state_scale, None, self.epsilon)
        i, f, g, o = jnp.split(from_input + from_state, 4)
        c = remember(c, i, f, g)
        h = reveal(normalised(c, cell.memory_scale, cell.memory_bias, self.epsilon), o)
        return LSTMState(h, c), h.astype(output_type)
