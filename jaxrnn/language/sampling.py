"""Continuing a prompt, greedily or by sampling."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrnn import masks, weights
from jaxrnn.cell import Cell, PyTree
from jaxrnn.checks import as_key, check_count
from jaxrnn.feedback import Turn, feed_back
from jaxrnn.language.decoding import begin, ended, is_known, is_stop
from jaxrnn.language.ids import Rows, checked_id, checked_rows


class Generated(NamedTuple):
    """What `generate` returns. A row is filled with `stop` after its end, and is -1 where logits were NaN."""

    tokens: jax.Array  # [*batch, steps], without the prompt
    lengths: jax.Array  # [*batch], counting the stop token
    state: PyTree  # has yet to read the last token, so that token is the prompt that goes on from here


def generate(
    model: Cell,
    prompts: ArrayLike,
    steps: int,
    *,
    lengths: ArrayLike | None = None,
    start: int | None = None,
    stop: int | None = None,
    key: jax.Array | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    state: PyTree = None,
    context: PyTree = None,
) -> Generated:
    """Continues each prompt by up to `steps` tokens, in one compiled loop. Dropout is off.

    Args:
        prompts: ids [*batch, time], with `lengths` if they are padded.
        start: an id to read before each prompt, which may then be empty.
        stop: the id that ends a row.
        key: draws each token from the model's distribution. Without it, the likeliest is taken.
        temperature: divides the logits; 0 takes the likeliest.
        top_k: draws only from the k likeliest tokens.
        top_p: then only from the fewest likeliest that hold this share of the probability.
        state, context: as for `scan`; they come from the encoder, if there is one.

    >>> count = jaxrnn.Embedding(jnp.roll(jnp.eye(4), 1, axis=1))
    >>> jaxrnn.language.generate(count, jnp.array([0]), 5).tokens.tolist()
    [1, 2, 3, 0, 1]
    """
    steps, start, stop = check_count("steps", steps, 0), checked_id("start", start), checked_id("stop", stop)
    top_k = None if top_k is None else check_count("top_k", top_k, 1)
    key = None if key is None else as_key(key)
    if is_known(temperature) and not 0 <= temperature < math.inf:  # type: ignore[operator]
        raise ValueError(f"temperature must be finite and 0 or more, but is {temperature}.")
    if is_known(top_p) and not 0 < top_p <= 1:  # type: ignore[operator]
        raise ValueError(f"top_p is a share of the probability and must be in (0, 1], but is {top_p}.")
    if is_known(temperature) and temperature == 0:
        key = None
    elif key is None and any(option is not None for option in (temperature, top_k, top_p)):
        raise ValueError("temperature, top_k and top_p shape a random draw, so they need a key: pass key=.")
    prompt = checked_rows(model, prompts, lengths, state, context, start)
    return _generate(model, prompt, key, 1.0 if temperature is None else temperature, top_p, top_k, steps, start, stop)


@functools.partial(jax.jit, static_argnames=("top_k", "steps", "start", "stop"))
def _generate(
    model: Cell,
    prompt: Rows,
    key: jax.Array | None,
    temperature: jax.Array,
    top_p: jax.Array | None,
    top_k: int | None,
    steps: int,
    start: int | None,
    stop: int | None,
) -> Generated:
    is_sound = temperature >= 0 if top_p is None else (temperature >= 0) & (top_p > 0) & (top_p <= 1)

    def choose(turn: Turn, logits: jax.Array, draw: jax.Array | None) -> tuple[Turn, jax.Array]:
        logits = masks.spoil(is_sound, weights.at_least_float32(logits))
        token = logits.argmax(-1) if draw is None else _sample(logits, draw, temperature, top_k, top_p)
        token = jnp.where(logits.max(-1) > -jnp.inf, token.astype(jnp.int32), -1)
        return Turn(turn.state, token, turn.memory | is_stop(token, stop)), token

    batch = prompt.lengths.shape
    turn = begin(model, prompt, start, stop)._replace(memory=jnp.zeros(batch, bool))
    draws = None if key is None else jax.random.uniform(key, (steps, *batch, 1))
    done = None if stop is None else lambda turn: turn.memory
    turn, tokens = feed_back(model, turn, choose, steps, draws, prompt.context, done=done)
    return Generated(*ended(tokens, stop), turn.state)


def _sample(
    logits: jax.Array, draw: jax.Array, temperature: jax.Array, top_k: int | None, top_p: jax.Array | None
) -> jax.Array:
    """Inverts the cumulative distribution at `draw`, so that the loop itself makes no random numbers."""
    ids = None
    if top_k is not None or top_p is not None:
        logits, ids = jax.lax.top_k(logits, min(top_k or logits.shape[-1], logits.shape[-1]))
    gaps = logits - logits.max(-1, keepdims=True)
    shares = jnp.where(gaps < 0, jnp.exp(gaps / jnp.asarray(temperature, logits.dtype)), 1)
    totals = jnp.cumsum(shares, axis=-1)
    allowed = shares > 0
    if top_p is not None:
        allowed &= totals - shares < jnp.asarray(top_p, logits.dtype) * totals[..., -1:]
    totals = jnp.where(allowed, totals, -1)
    place = (totals >= draw.astype(totals.dtype) * totals.max(-1, keepdims=True)).argmax(-1)
    return place if ids is None else jnp.take_along_axis(ids, place[..., None], -1)[..., 0]
