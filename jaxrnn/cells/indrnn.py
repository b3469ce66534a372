"""The independently recurrent network."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp

from jaxrnn import checks, weights
from jaxrnn.cell import Cell, static

UNIT_INTERVAL = jax.nn.initializers.uniform(1.0)


class IndRNN(Cell):
    """h' = activation(x U + w * h + b), from Li et al. (2018), "Independently recurrent neural network".

    Each unit hears only its own past. As in the paper, w is kept within [-limit, limit], since a gradient
    grows as w ** steps; here it is clipped when it is used, so the optimiser needs no extra step. `init`
    sets a limit of 1; 2 ** (1 / steps) allows growth by 2, and None any. The state and the output are both h.

    >>> cell = jaxrnn.IndRNN.init(jax.random.key(0), 3, 8)
    >>> cell.state_weight.shape, jaxrnn.scan(cell, jnp.ones((2, 5, 3)))[1].shape
    ((8,), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, H")
    state_weight: jax.Array = weights.shaped("H")
    bias: jax.Array | None = weights.shaped("H", default=None)
    activation: Callable[[jax.Array], jax.Array] = static(default=jax.nn.relu)
    limit: float | None = static(default=None)

    def __post_init__(self) -> None:
        checks.check_function("IndRNN's activation", self.activation, "jax.nn.relu")
        if self.limit is not None:
            checks.check_positive("IndRNN's limit", self.limit)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        activation: Callable[[jax.Array], jax.Array] = jax.nn.relu,
        limit: float | None = 1.0,
        **options: Unpack[weights.Options],
    ) -> IndRNN:
        """Also takes the options of `LSTM.init`. By default w is uniform in [0, 1)."""
        options = weights.settled(cls.__name__, options, state_init=UNIT_INTERVAL)
        drawn = weights.draw_cell(cls.__name__, key, 1, input_size, hidden_size, options, (hidden_size,))
        return cls(*drawn, activation, limit)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(len(self.state_weight), weights.widened(self))

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        cell, h, x, output_type = weights.prepared(self, state, x)
        w = cell.state_weight
        if self.limit is not None:  # jnp.clip would halve the gradient of a weight that starts at the limit
            w = jnp.where(abs(w) > float(self.limit), jnp.sign(w) * float(self.limit), w)
        h = self.activation(weights.affine(x, cell.input_weight, cell.bias) + w * h)
        return h, h.astype(output_type)
