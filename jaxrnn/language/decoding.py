"""What sampling and beam search share: reading the prompt, and ending rows at their stop token."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.cell import Cell
from jaxrnn.feedback import Turn, read_prompt
from jaxrnn.language.ids import Rows, after_start, count_logits


def is_known(value: Any) -> bool:
    return value is not None and not isinstance(value, jax.core.Tracer)


def begin(model: Cell, prompt: Rows, start: int | None, stop: int | None) -> Turn:
    ids, lengths, state, context = prompt
    classes = count_logits(model, lengths.shape, context)
    if stop is not None and stop not in range(classes):
        raise ValueError(f"stop must be an id that the model scores, 0..{classes - 1}, but is {stop!r}.")
    if start is not None:
        ids, lengths = after_start(start, ids), lengths + 1
    return read_prompt(model, ids.astype(jnp.int32), lengths, state, context)


def is_stop(tokens: jax.Array, stop: int | None) -> jax.Array:
    return jnp.zeros(tokens.shape, bool) if stop is None else tokens == stop


def ended(tokens: jax.Array, stop: int | None) -> tuple[jax.Array, jax.Array]:
    """Tokens [time, ...] as [..., time], filled with `stop` after the first, and their lengths."""
    tokens = jnp.moveaxis(tokens, 0, -1)
    stops = is_stop(tokens, stop).astype(jnp.int32)
    real = jnp.cumsum(stops, axis=-1) == stops
    return jnp.where(real, tokens, stop or 0), real.sum(-1, dtype=jnp.int32)
