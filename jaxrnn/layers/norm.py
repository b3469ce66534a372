"""Layer normalisation."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn import checks, weights
from jaxrnn.cell import Cell, static

EPSILON = 1e-5


def normalised(x: jax.Array, scale: jax.Array, bias: jax.Array | None, epsilon: float) -> jax.Array:
    centred = x - x.mean()  # before squaring, or a large mean would cancel the variance's digits
    y = centred * jax.lax.rsqrt((centred * centred).mean() + float(epsilon)) * scale
    return y if bias is None else y + bias


class LayerNorm(Cell):
    """y = (x - mean(x)) / sqrt(var(x) + epsilon) * scale + bias, from Ba et al. (2016), "Layer normalization".

    The mean and the variance are over the features of one step, in float32 or wider.

    >>> layer = jaxrnn.LayerNorm.init(jax.random.key(0), 2)
    >>> jaxrnn.step(layer, jnp.array([10.0, 30.0]))[1].round(3).tolist()
    [-1.0, 1.0]
    """

    scale: jax.Array = weights.shaped("size")
    bias: jax.Array | None = weights.shaped("size", default=None)
    epsilon: float = static(default=EPSILON)

    def __post_init__(self) -> None:
        checks.check_positive("LayerNorm's epsilon", self.epsilon)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        size: int,
        *,
        epsilon: float = EPSILON,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        scale_init: weights.Initializer = jax.nn.initializers.ones,
        bias_init: weights.Initializer = weights.ZEROS,
    ) -> LayerNorm:
        weights.check_sizes(cls.__name__, size=size)
        scale_key, bias_key = weights.split(key)
        bias = weights.draw(bias_init, bias_key, (size,), dtype) if use_bias else None
        return cls(weights.draw(scale_init, scale_key, (size,), dtype), bias, epsilon)

    def __call__(self, state: tuple[()], x: jax.Array) -> tuple[tuple[()], jax.Array]:
        weights.check_input(self, x, self.scale)
        layer, wide = weights.cast((self, x), weights.widened(self, x))
        return state, normalised(wide, layer.scale, layer.bias, self.epsilon).astype(weights.promoted(self, x))
