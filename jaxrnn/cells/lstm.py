"""Long short-term memory."""

from __future__ import annotations

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.nn import sigmoid
from jax.typing import DTypeLike

from jaxrnn import weights
from jaxrnn.cell import Cell


class LSTMState(NamedTuple):
    """An LSTM's output `h` and memory `c`."""

    h: jax.Array
    c: jax.Array


def open_forget_gate(key: jax.Array, shape: tuple[int], dtype: DTypeLike) -> jax.Array:
    """A bias of 1 for the forget gate and 0 for the others, so that a new LSTM remembers."""
    return jnp.repeat(jnp.array([0, 1, 0, 0], dtype), shape[0] // 4)


def empty_state(cell: Cell, output_size: int, memory_size: int) -> LSTMState:
    dtype = weights.widened(cell)
    return LSTMState(jnp.zeros(output_size, dtype), jnp.zeros(memory_size, dtype))


def remember(c: jax.Array, i: jax.Array, f: jax.Array, g: jax.Array) -> jax.Array:
    """The new memory, from the old and the gates before their activations."""
    return sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)


def reveal(c: jax.Array, o: jax.Array) -> jax.Array:
    """What the output gate shows of the memory."""
    return sigmoid(o) * jnp.tanh(c)


class LSTM(Cell):
    """The LSTM of Hochreiter and Schmidhuber (1997), with the forget gate of Gers et al. (2000).

        i, f, g, o = x U + h W + b
        c' = sigmoid(f) c + sigmoid(i) tanh(g)
        h' = sigmoid(o) tanh(c')

    The state is `LSTMState(h, c)` and the output is h.

    >>> cell = jaxrnn.LSTM.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.c.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 4H")
    state_weight: jax.Array = weights.shaped("H, 4H")
    bias: jax.Array | None = weights.shaped("4H", default=None)

    @classmethod
    def init(cls, key: jax.Array, input_size: int, hidden_size: int, **options: Unpack[weights.Options]) -> LSTM:
        """Takes `use_bias`, `dtype`, and the JAX initialisers `input_init`, `state_init` and `bias_init`."""
        options = weights.settled(cls.__name__, options, bias_init=open_forget_gate)
        return cls(*weights.draw_cell(cls.__name__, key, 4, input_size, hidden_size, options))

    def initial_state(self) -> LSTMState:
        return empty_state(self, len(self.state_weight), len(self.state_weight))

    def __call__(self, state: LSTMState, x: jax.Array) -> tuple[LSTMState, jax.Array]:
        cell, (h, c), x, output_type = weights.prepared(self, state, x)
        i, f, g, o = jnp.split(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight, 4)
        c = remember(c, i, f, g)
        h = reveal(c, o)
        return LSTMState(h, c), h.astype(output_type)
