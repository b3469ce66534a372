"""What scoring and decoding both ask of a model and its ids."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxrnn
from jaxrnn import Cell
from jaxrnn.feedback import PyTree, check_count, checked_lengths


def checked_ids(model: Cell, ids: Any, lengths: ArrayLike | None, start: int | None) -> tuple[Any, jax.Array]:
    """`ids` as an array [*batch, time], and each row's length."""
    try:
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    except ValueError:
        raise ValueError("Rows of ids differ in length. Use jaxrnn.pad, and pass its lengths too.") from None
    ids = ids if ids.size else ids.astype(np.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Expected integer ids, but got {ids.dtype}. Turn text into ids with Vocabulary.encode.")
    if isinstance(model, Cell) and model.input_rank != 0:
        raise ValueError(f"The model must read one id a step, but its input_rank is {model.input_rank}, not 0.")
    if_empty = "Pass start, the id that the model reads before a sequence's first token." if start is None else None
    rows = checked_lengths(model, ids, lengths, if_empty)
    if start is not None:
        check_count("start", start, 0)
        model.check_inputs(np.asarray(start), lambda: np.array(True))
    return ids, rows


def after_start(start: int, ids: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.full((*ids.shape[:-1], 1), start, jnp.int32), ids.astype(jnp.int32)], axis=-1)


def count_logits(model: Cell, batch: tuple[int, ...], context: PyTree) -> int:
    """The number of ids that the model scores. `step` refuses a model that could look ahead."""
    _, logits = jax.eval_shape(lambda: jaxrnn.step(model, jnp.zeros(batch, jnp.int32), context=context))
    if not isinstance(logits, jax.ShapeDtypeStruct) or logits.ndim != len(batch) + 1:
        shapes = jax.tree.map(lambda leaf: leaf.shape[len(batch) :], logits)
        raise ValueError(f"The model must output one vector of logits a step, but its output has shape {shapes}.")
    return logits.shape[-1]
