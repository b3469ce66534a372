"""Dropout."""

from __future__ import annotations

import numbers

import jax
import jax.numpy as jnp

from jaxrnn.cell import Cell, PyTree, static


class Dropout(Cell):
    """Zeroes each value with probability `rate` and scales the rest by 1 / (1 - rate).

    From Srivastava et al. (2014). It is active only when `scan` or `step` is given a `key`.

    >>> ys = jaxrnn.scan(jaxrnn.Dropout(0.5), jnp.ones((20, 4)), key=jax.random.key(0))[1]
    >>> jnp.unique(ys).tolist()
    [0.0, 2.0]
    """

    rate: float = static()

    def __post_init__(self) -> None:
        if not isinstance(self.rate, numbers.Real):
            raise TypeError(f"Dropout's rate must be a Python number, but is {self.rate!r}.")
        if not 0 <= self.rate < 1:
            raise ValueError(f"Dropout's rate is the share to drop and must be in [0, 1), but is {self.rate}.")

    def __call__(self, state: tuple[()], x: PyTree, *, key: jax.Array | None) -> tuple[tuple[()], PyTree]:
        if key is None or self.rate == 0:
            return state, x
        leaves, structure = jax.tree.flatten(x)
        keys = [key] if len(leaves) == 1 else jax.random.split(key, len(leaves))
        return state, structure.unflatten(map(self._drop, leaves, keys))

    def _drop(self, x: jax.Array, key: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"Dropout takes floating-point inputs, but got {x.dtype}. Put it after the Embedding.")
        share = 1 - float(self.rate)
        return jnp.where(jax.random.bernoulli(key, share, x.shape), x / share, 0)
