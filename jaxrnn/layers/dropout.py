"""Dropout."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.cell import Cell, PyTree, call_declared, static
from jaxrnn.checks import check_number, check_switch


class Dropout(Cell):
    """Zeroes each value with probability `rate` and scales the rest by 1 / (1 - rate).

    From Srivastava et al. (2014). It is active only when `scan` or `step` is given a `key`. With
    `variational`, each row keeps one mask for all its steps, as in Gal and Ghahramani (2016).

    >>> ys = jaxrnn.scan(jaxrnn.Dropout(0.5), jnp.ones((20, 4)), key=jax.random.key(0))[1]
    >>> jnp.unique(ys).tolist()
    [0.0, 2.0]
    >>> ys = jaxrnn.scan(jaxrnn.Dropout(0.5, variational=True), jnp.ones((20, 4)), key=jax.random.key(0))[1]
    >>> bool((ys == ys[0]).all())
    True
    """

    rate: float = static()
    variational: bool = static(default=False)

    def __post_init__(self) -> None:
        check_rate("Dropout", self.rate)
        check_switch("Dropout's variational", self.variational)

    def __call__(self, state: tuple[()], x: PyTree, **extras: Any) -> tuple[tuple[()], PyTree]:
        return state, call_declared(self._for_row if self.variational else self._for_step, "Dropout", (x,), extras)

    def _for_row(self, x: PyTree, *, sequence_key: jax.Array | None) -> PyTree:
        return self._for_step(x, key=sequence_key)

    def _for_step(self, x: PyTree, *, key: jax.Array | None) -> PyTree:
        if key is None or self.rate == 0:
            return x
        for leaf in jax.tree.leaves(x):
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                raise TypeError(
                    f"Dropout takes floating-point inputs, but got {leaf.dtype}. Put it after the Embedding."
                )
        return jax.tree.map(lambda leaf, key: dropped(leaf, key, self.rate), x, keys_like(x, key))


def check_rate(layer: str, rate: Any) -> None:
    if not 0 <= check_number(f"{layer}'s rate", rate) < 1:
        raise ValueError(f"{layer}'s rate is the share to drop and must be in [0, 1), but is {rate}.")


def keys_like(tree: PyTree, key: jax.Array) -> PyTree:
    """A key for each leaf of `tree`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [key] if len(leaves) == 1 else jax.random.split(key, len(leaves)))


def dropped(x: jax.Array, key: jax.Array, rate: float) -> jax.Array:
    share = 1 - float(rate)
    return jnp.where(jax.random.bernoulli(key, share, x.shape), x / share, 0)
