"""The linear recurrent unit."""

from __future__ import annotations

import math
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp

from jaxrnn import checks, weights
from jaxrnn.cell import Cell


class LRUState(NamedTuple):
    """The two parts of an LRU's complex state."""

    real: jax.Array
    imag: jax.Array


class LRU(Cell):
    """The LRU of Orvieto et al. (2023), "Resurrecting recurrent neural networks for long sequences".

        lambda = exp(-exp(log_decay) + i exp(log_phase))
        s' = lambda * s + exp(log_gain) * (x B)
        y = Re(s' C) + x D + b

    No weights make |lambda| exceed 1. B and C are complex, and are held as real and imaginary parts so that
    any optimiser is right for them. The state has H complex entries and the output H real ones. The cell is
    linear: follow it with a nonlinearity.

    >>> cell = jaxrnn.LRU.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)))
    >>> state.real.shape, ys.shape
    ((2, 8), (2, 5, 8))
    """

    input_weight: jax.Array = weights.shaped("in, 2H")  # Re B, then Im B
    output_weight: jax.Array = weights.shaped("2H, H")  # Re C, then Im C
    skip_weight: jax.Array = weights.shaped("in, H")  # D
    bias: jax.Array | None = weights.shaped("H")
    log_decay: jax.Array = weights.shaped("H")
    log_phase: jax.Array = weights.shaped("H")
    log_gain: jax.Array = weights.shaped("H")

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        hidden_size: int,
        *,
        min_radius: float = 0.9,
        max_radius: float = 0.999,
        max_phase: float = math.tau,
        output_init: weights.Initializer = weights.GLOROT,
        **options: Unpack[weights.Options],
    ) -> LRU:
        """Draws lambda evenly from a ring's sector. Also takes `use_bias`, `dtype`, `input_init` and `bias_init`.

        A unit remembers for about 1 / (1 - |lambda|) steps. The gain starts at sqrt(1 - |lambda|^2), which
        gives every unit the same variance on white noise.
        """
        checks.check_positive("LRU's max_phase", max_phase)
        if not (0 <= min_radius <= max_radius <= 1 and min_radius < 1 and max_radius > 0):
            raise ValueError(
                "LRU needs 0 <= min_radius <= max_radius <= 1, with some radius strictly between 0 and 1, "
                f"but they are {min_radius} and {max_radius}."
            )
        options, name = weights.settled(cls.__name__, options, state_init=None), cls.__name__
        input_key, skip_key, output_key, ring_key = weights.split(key, 4)
        input_weight, _, _ = weights.draw_cell(
            name, input_key, 2, input_size, hidden_size, options | {"use_bias": False}
        )
        skip_weight, _, bias = weights.draw_cell(name, skip_key, 1, input_size, hidden_size, options)
        output_weight = weights.draw(output_init, output_key, (2 * hidden_size, hidden_size), options["dtype"])
        ring = _draw_ring(ring_key, hidden_size, (min_radius, max_radius), max_phase, weights.widened(input_weight))
        return cls(input_weight, output_weight, skip_weight, bias, *weights.cast(ring, options["dtype"]))

    def initial_state(self) -> LRUState:
        return LRUState(*(jnp.zeros(len(self.log_decay), weights.widened(self)) for _ in LRUState._fields))

    def __call__(self, state: LRUState, x: jax.Array) -> tuple[LRUState, jax.Array]:
        cell, (real, imag), x, output_type = weights.prepared(self, state, x)
        radius, phase, gain = jnp.exp(-jnp.exp(cell.log_decay)), jnp.exp(cell.log_phase), jnp.exp(cell.log_gain)
        cos, sin = radius * jnp.cos(phase), radius * jnp.sin(phase)
        x_real, x_imag = jnp.split(x @ cell.input_weight, 2)
        real, imag = cos * real - sin * imag + gain * x_real, sin * real + cos * imag + gain * x_imag
        c_real, c_imag = jnp.split(cell.output_weight, 2)
        y = real @ c_real - imag @ c_imag + weights.affine(x, cell.skip_weight, cell.bias)
        return LRUState(real, imag), y.astype(output_type)


def _draw_ring(
    key: jax.Array, size: int, radii: tuple[float, float], max_phase: float, dtype: jnp.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`log_decay`, `log_phase` and `log_gain`. It works with 1 - |lambda|^2, which keeps its digits near the circle."""
    margin = float(jnp.finfo(dtype).eps)  # off the ends, where the logarithms are infinite
    area, turn = jax.random.uniform(key, (2, size), dtype, margin, 1 - margin)
    most, least = (1 - float(radius) ** 2 for radius in radii)
    lost = jnp.minimum(least + area * (most - least), 1 - margin)
    return jnp.log(-jnp.log1p(-lost) / 2), jnp.log(turn * float(max_phase)), jnp.log(lost) / 2
