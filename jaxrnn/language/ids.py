"""What scoring and decoding both ask of a model and its ids."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jaxrnn
from jaxrnn.cell import Cell, PyTree, check_layer
from jaxrnn.checks import check_count
from jaxrnn.feedback import checked_lengths


class Rows(NamedTuple):
    """Sequences of ids, and what the model reads them with."""

    ids: jax.Array  # [*batch, time]
    lengths: jax.Array
    state: PyTree
    context: PyTree


def checked_id(name: str, value: Any) -> int | None:
    return None if value is None else check_count(f"{name}, an id such as Vocabulary.{name},", value, 0)


def checked_rows(
    model: Cell, ids: Any, lengths: ArrayLike | None, state: PyTree, context: PyTree, start: int | None
) -> Rows:
    check_layer(model, "model")
    try:
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    except ValueError:
        raise ValueError("Rows of ids differ in length. Use jaxrnn.pad, and pass its lengths too.") from None
    ids = ids if ids.size else ids.astype(np.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"Expected integer ids, but got {ids.dtype}. Turn text into ids with Vocabulary.encode.")
    if model.input_rank != 0:
        raise ValueError(f"The model must read one id a step, but its input_rank is {model.input_rank}, not 0.")
    if_empty = "Pass start, the id that the model reads before a sequence's first token." if start is None else None
    rows = checked_lengths(model, ids, lengths, state, context, if_empty)
    if start is not None:
        model.check_inputs(np.asarray(start), lambda: np.array(True))
    return Rows(ids, rows, state, context)


def after_start(start: int, ids: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.full((*ids.shape[:-1], 1), start, jnp.int32), ids.astype(jnp.int32)], axis=-1)


def count_logits(model: Cell, batch: tuple[int, ...], context: PyTree) -> int:
    """The number of ids that the model scores. `step` refuses a model that could look ahead."""
    _, logits = jax.eval_shape(lambda: jaxrnn.step(model, jnp.zeros(batch, jnp.int32), context=context))
    if not isinstance(logits, jax.ShapeDtypeStruct) or logits.ndim != len(batch) + 1:
        shapes = jax.tree.map(lambda leaf: leaf.shape[len(batch) :], logits)
        raise ValueError(f"The model must output one vector of logits a step, but its output has shape {shapes}.")
    return logits.shape[-1]
