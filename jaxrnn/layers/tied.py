"""One table for a model's input and its output."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn import weights
from jaxrnn.cell import Cell, nested
from jaxrnn.layers.embedding import Embedding
from jaxrnn.layers.functions import as_layer, wrap_function
from jaxrnn.layers.stack import Stack


class Tied(Cell):
    """logits = body(table[id]) table^T + bias, from Press and Wolf (2017).

    The table is one leaf, so it stays shared under any optimiser. The layer runs as the stack of its
    three `layers`, and has that stack's state.

    >>> model = jaxrnn.Tied.init(jax.random.key(0), 10, 8, jaxrnn.GRU.init(jax.random.key(1), 8, 8))
    >>> jaxrnn.scan(model, jnp.array([[3, 1, 4]]))[1].shape
    (1, 3, 10)
    """

    embedding: Embedding = nested()
    body: Cell = nested()
    bias: jax.Array | None = None  # (vocabulary_size,)

    input_rank = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "body", wrap_function(self.body))

    @classmethod
    def init(
        cls,
        key: jax.Array,
        vocabulary_size: int,
        size: int,
        body: Cell,
        *,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
        table_init: weights.Initializer | None = None,
    ) -> Tied:
        """`body` maps `size` features to `size`. The table's variance is 1 / size, so that logits start small."""
        weights.check_sizes(cls.__name__, vocabulary_size=vocabulary_size, size=size)
        table_init = table_init or jax.nn.initializers.normal(size**-0.5)
        embedding = Embedding.init(key, vocabulary_size, size, dtype=dtype, table_init=table_init)
        return cls(embedding, body, jnp.zeros(vocabulary_size, dtype) if use_bias else None)

    @property
    def layers(self) -> tuple[Cell, Cell, Cell]:
        return self.embedding, self.body, as_layer(_score, (self.embedding.table, self.bias))

    # With a stack's own step, `scan` runs the parts one by one, and the body reaches the kernel alone.
    __call__ = Stack.__call__
    initial_state = Stack.initial_state
    check_inputs = Stack.check_inputs


def _score(params: tuple[jax.Array, jax.Array | None], x: jax.Array) -> jax.Array:
    (table, bias), x = weights.cast((params, x), weights.promoted(params, x))
    if jnp.shape(x) != table.shape[1:]:
        raise ValueError(
            f"Tied multiplies its body's output by the table, so that output must have shape {table.shape[1:]}, but "
            f"has shape {jnp.shape(x)}. End the body with a Linear to the embedding's size."
        )
    if bias is not None and bias.shape != table.shape[:1]:
        raise ValueError(f"Tied's bias must have one entry for each id, {table.shape[:1]}, but has shape {bias.shape}.")
    return weights.affine(x, table.T, bias)
