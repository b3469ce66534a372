"""The probability that a model gives to sequences."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import jaxrnn
from jaxrnn import indices, masks
from jaxrnn.cell import Cell, PyTree
from jaxrnn.language.ids import Rows, after_start, checked_id, checked_rows, count_logits

LONGEST_PIECE = 256  # steps whose logits exist at once, so that a whole book can be scored


def log_prob(
    model: Cell,
    tokens: ArrayLike,
    *,
    start: int,
    lengths: ArrayLike | None = None,
    state: PyTree = None,
    context: PyTree = None,
    per_token: bool = False,
) -> jax.Array:
    """log p(x1, ..., xT) = sum over t of log p(xt | x1, ..., xt-1), in nats, for each row of `tokens`.

    `tokens` is [*batch, time]. The model predicts the first from the id `start`. The result is
    [*batch], or with `per_token` the terms of the sum, [*batch, time], which are 0 at padding.

    >>> coin = jaxrnn.Embedding(jnp.zeros((2, 2)))
    >>> round(float(jnp.exp(jaxrnn.language.log_prob(coin, jnp.array([1, 0, 1]), start=0))), 3)
    0.125
    """
    if (first := checked_id("start", start)) is None:
        raise TypeError("start must be the id that the model reads before the first token, such as Vocabulary.start.")
    terms = _terms(model, checked_rows(model, tokens, lengths, state, context, first), first)
    return terms if per_token else terms.sum(-1)


def perplexity(
    model: Cell,
    tokens: ArrayLike,
    *,
    start: int,
    lengths: ArrayLike | None = None,
    state: PyTree = None,
    context: PyTree = None,
) -> jax.Array:
    """exp(-mean log p), over all real tokens of the batch; NaN if there are none.

    >>> die = jaxrnn.Embedding(jnp.zeros((6, 6)))
    >>> round(float(jaxrnn.language.perplexity(die, jnp.array([[5, 0, 3]]), start=0)), 3)
    6.0
    """
    terms = log_prob(model, tokens, start=start, lengths=lengths, state=state, context=context, per_token=True)
    return jnp.exp(-terms.sum() / (terms.size if lengths is None else jnp.asarray(lengths, terms.dtype).sum()))


@functools.partial(jax.jit, static_argnames="start")
def _terms(model: Cell, rows: Rows, start: int) -> jax.Array:
    tokens, lengths, state, context = rows
    batch, time = lengths.shape, tokens.shape[-1]
    count_logits(model, batch, context)
    pieces = max(-(-time // LONGEST_PIECE), 1)
    size = -(-time // pieces)

    def cut(array: jax.Array) -> jax.Array:
        padded = jnp.pad(array, [(0, 0)] * len(batch) + [(0, pieces * size - time)])
        return jnp.moveaxis(padded.reshape(*batch, pieces, size), -2, 0)

    def score(state: PyTree, piece: tuple[jax.Array, ...]) -> tuple[PyTree, jax.Array]:
        inputs, targets, mask = piece
        state, logits = jaxrnn.scan(model, inputs, state=state, lengths=mask.sum(-1), context=context)
        return state, -jaxrnn.cross_entropy(logits, targets, mask=mask, reduction="none")

    inputs = after_start(start, tokens)[..., :-1]
    # Reading no steps checks the state, and gives it the type that the loop keeps.
    state, _ = jaxrnn.scan(model, inputs[..., :0], state=state, context=context)
    _, terms = jax.lax.scan(score, state, (cut(inputs), cut(tokens), cut(jaxrnn.length_mask(lengths, time))))
    terms = jnp.moveaxis(terms, 0, -2).reshape(*batch, pieces * size)[..., :time]
    return masks.spoil(indices.in_range(lengths, time + 1), terms)
