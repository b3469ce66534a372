"""Initialisers that give a new cell a long memory."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn.checks import check_number, shown

__all__ = ["chrono", "identity"]

# For each gate of a cell: 1 if opening it keeps the state, -1 if that overwrites the state, 0 if neither.
_GATES = {
    **dict.fromkeys(("LSTM", "PeepholeLSTM", "ProjectedLSTM", "LayerNormLSTM"), (-1, 1, 0, 0)),
    "SLSTM": (0, 1, 0, 0),  # its normaliser cancels the input gate's bias
    "GRU": (0, 1, 0),
    "MinGRU": (-1, 0),
    "MinLSTM": (-1, 1, 0),
}


@dataclasses.dataclass(frozen=True)
class Chrono:
    """What `chrono` returns."""

    steps: float
    gates: tuple[int, ...] | None

    def for_cell(self, name: str) -> Chrono:
        return dataclasses.replace(self, gates=self.gates or _GATES.get(name))

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        if self.gates is None:
            raise ValueError(
                f"chrono knows the gates of {', '.join(_GATES)}. For another gated cell, give each gate's part: "
                "chrono(steps, gates=(-1, 1, 0, 0)) is an LSTM's. For a cell without gates, use state_init=identity()."
            )
        if len(shape) != 1 or shape[0] % len(self.gates):
            raise ValueError(
                f"chrono draws the bias of {len(self.gates)} gates of one size, but was asked for shape {shape}. "
                "Pass it as bias_init, with one entry of gates for each gate."
            )
        delays = jax.random.uniform(key, (shape[0] // len(self.gates),), dtype, 1, self.steps - 1)
        return jnp.outer(jnp.array(self.gates, dtype), jnp.log(delays)).ravel()


def chrono(steps: float, *, gates: Sequence[int] | None = None) -> Chrono:
    """A `bias_init` that spreads a gated cell's time constants evenly up to `steps`.

        b_forget = log(u), b_input = -b_forget, with u uniform in [1, steps - 1]

    From Tallec and Ollivier (2018), "Can recurrent neural networks warp time?". The built-in cells
    tell it their gates. For a cell of your own, `gates` has an entry for each block of the bias: 1 for
    a gate that keeps the state, -1 for one that overwrites it, and 0 for a bias of zero.

    >>> cell = jaxrnn.LSTM.init(jax.random.key(0), 3, 8, bias_init=jaxrnn.initializers.chrono(1000))
    >>> i, f, g, o = jnp.split(cell.bias, 4)
    >>> bool((i == -f).all()), bool(f.max() < jnp.log(1000))
    (True, True)
    """
    if not 2 <= check_number("chrono's steps", steps) < math.inf:
        raise ValueError(f"chrono's steps is the longest delay to remember and must be at least 2, but is {steps}.")
    if gates is not None and not (isinstance(gates, Sequence) and gates and set(gates) <= {-1, 0, 1}):
        raise ValueError(f"chrono's gates must list -1, 0 or 1 for each gate, but is {gates!r}.")
    return Chrono(float(steps), None if gates is None else tuple(gates))


def identity(scale: float = 1.0) -> Callable[..., jax.Array]:
    """A `state_init` of `scale` times the identity, or of its diagonal for a vector such as `IndRNN`'s.

    With ReLU it makes the IRNN of Le et al. (2015), "A simple way to initialize recurrent networks of
    rectified linear units".

    >>> start = jaxrnn.initializers.identity()
    >>> jaxrnn.Elman.init(jax.random.key(0), 3, 2, activation=jax.nn.relu, state_init=start).state_weight.tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"identity's scale must be a number, but is {shown(scale)}. Write state_init=identity().")

    def initializer(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        if len(shape) not in (1, 2):
            raise ValueError(f"identity makes a matrix or its diagonal, but was asked for shape {shape}.")
        return float(scale) * (jnp.ones(shape, dtype) if len(shape) == 1 else jnp.eye(shape[0], shape[1], dtype=dtype))

    return initializer
