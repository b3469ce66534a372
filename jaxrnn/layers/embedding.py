"""A table of vectors, looked up by id."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrnn import indices, weights
from jaxrnn.cell import Cell, PyTree

NORMAL = jax.nn.initializers.normal(1.0)


class Embedding(Cell):
    """y = table[id]. An id outside the table is an error, or gives NaN when it is traced.

    >>> layer = jaxrnn.Embedding.init(jax.random.key(0), 10, 4)
    >>> jaxrnn.scan(layer, jnp.array([[3, 1, 4]]))[1].shape
    (1, 3, 4)
    """

    table: jax.Array  # (vocabulary_size, size)

    input_rank = 0

    @classmethod
    def init(
        cls,
        key: jax.Array,
        vocabulary_size: int,
        size: int,
        *,
        dtype: DTypeLike = jnp.float32,
        table_init: weights.Initializer = NORMAL,
    ) -> Embedding:
        weights.check_sizes(cls.__name__, vocabulary_size=vocabulary_size, size=size)
        return cls(weights.draw(table_init, key, (vocabulary_size, size), dtype))

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        fix = "Enlarge the vocabulary, or mark padding with lengths or mask."
        for ids in jax.tree.leaves(xs):
            indices.check_range("Embedding ids", ids, len(self.table), fix, real)

    def __call__(self, state: tuple[()], x: jax.Array) -> tuple[tuple[()], jax.Array]:
        if not hasattr(x, "dtype") and not isinstance(x, int):
            raise TypeError(f"Embedding takes one id a step, but got {jax.tree.structure(x)}. Pass one array of ids.")
        x, table = jnp.asarray(x), jnp.asarray(self.table)
        if not jnp.issubdtype(x.dtype, jnp.integer):
            raise TypeError(f"Embedding takes integer ids, but got {x.dtype}. Use Linear for real-valued inputs.")
        if not jnp.issubdtype(table.dtype, jnp.inexact):  # which has no NaN for an id out of range
            raise TypeError(f"Embedding's table must be floating-point, but is {table.dtype}.")
        if x.ndim == 0:
            self.check_inputs(x, lambda: np.array(True))
        rows = table.at[indices.as_index(x)]
        return state, rows.get(mode="fill", fill_value=float("nan"), wrap_negative_indices=False)
