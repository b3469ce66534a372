"""An affine map of each step."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn import weights
from jaxrnn.cell import Cell


class Linear(Cell):
    """y = x V + b.

    >>> layer = jaxrnn.Linear(jnp.array([[2.0], [3.0]]), jnp.array([1.0]))
    >>> jaxrnn.step(layer, jnp.ones(2))[1].tolist()
    [6.0]
    """

    weight: jax.Array = weights.shaped("in, out")
    bias: jax.Array | None = weights.shaped("out", default=None)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        input_size: int,
        output_size: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        weight_init: weights.Initializer = weights.GLOROT,
        bias_init: weights.Initializer = weights.ZEROS,
    ) -> Linear:
        weights.check_sizes(cls.__name__, input_size=input_size, output_size=output_size)
        weight_key, bias_key = weights.split(key)
        bias = weights.draw(bias_init, bias_key, (output_size,), dtype) if use_bias else None
        return cls(weights.draw(weight_init, weight_key, (input_size, output_size), dtype), bias)

    def __call__(self, state: tuple[()], x: jax.Array) -> tuple[tuple[()], jax.Array]:
        weights.check_input(self, x, self.weight)
        layer, x = weights.cast((self, x), weights.promoted(self, x))
        return state, weights.affine(x, layer.weight, layer.bias)
