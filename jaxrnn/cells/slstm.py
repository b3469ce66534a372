"""The scalar LSTM of xLSTM, with exponential gates."""

from __future__ import annotations

from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, sigmoid

from jaxrnn import weights
from jaxrnn.cell import Cell, static
from jaxrnn.cells.lstm import open_forget_gate


class SLSTMState(NamedTuple):
    """An sLSTM's output `h`, memory `c`, normaliser `n` and stabiliser `m`; c and n are divided by exp(m)."""

    h: jax.Array
    c: jax.Array
    n: jax.Array
    m: jax.Array


class SLSTM(Cell):
    """The sLSTM of Beck et al. (2024), "xLSTM: extended long short-term memory", with one head.

        i, f, g, o = x U + h W + b
        c' = sigmoid(f) c + exp(i) tanh(g)
        n' = sigmoid(f) n + exp(i)
        h' = sigmoid(o) c' / n'

    With `exponential_forget`, exp(f) stands for sigmoid(f). The paper's stabiliser m' = max(log(forget
    gate) + m, i) scales c and n so that nothing overflows, and leaves h as it is. The output is h.

    >>> cell = jaxrnn.SLSTM.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.full((2, 5, 3), 1e4))
    >>> ys.shape, bool(jnp.isfinite(ys).all())
    ((2, 5, 8), True)
    """

    input_weight: jax.Array = weights.shaped("in, 4H")
    state_weight: jax.Array = weights.shaped("H, 4H")
    bias: jax.Array | None = weights.shaped("4H", default=None)
    exponential_forget: bool = static(default=False)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        exponential_forget: bool = False,
        **options: Unpack[weights.Options],
    ) -> SLSTM:
        """Also takes the options of `LSTM.init`. An exponential forget gate is open at its default bias of zero."""
        bias_init = weights.ZEROS if exponential_forget else open_forget_gate
        options = weights.settled(cls.__name__, options, bias_init=bias_init)
        return cls(*weights.draw_cell(cls.__name__, key, 4, input_size, hidden_size, options), exponential_forget)

    def initial_state(self) -> SLSTMState:
        return SLSTMState(*(jnp.zeros(len(self.state_weight), weights.widened(self)) for _ in SLSTMState._fields))

    def __call__(self, state: SLSTMState, x: jax.Array) -> tuple[SLSTMState, jax.Array]:
        cell, (h, c, n, m), x, output_type = weights.prepared(self, state, x)
        i, f, g, o = jnp.split(weights.affine(x, cell.input_weight, cell.bias) + h @ cell.state_weight, 4)
        # An empty memory has no scale to keep. Holding on to m there could round exp(i - m), and so n, to zero.
        kept = jnp.where(n == 0, i, m + (f if self.exponential_forget else log_sigmoid(f)))
        m = jnp.maximum(kept, i)
        keep, write = jnp.exp(kept - m), jnp.exp(i - m)
        c, n = keep * c + write * jnp.tanh(g), keep * n + write
        h = sigmoid(o) * c / n
        return SLSTMState(h, c, n, m), h.astype(output_type)
