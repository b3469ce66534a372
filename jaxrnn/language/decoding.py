"""Continuing a prompt: by sampling, greedily, or by beam search."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrnn import masks, weights
from jaxrnn.cell import Cell, PyTree
from jaxrnn.checks import as_key, check_count
from jaxrnn.feedback import Turn, feed_back, read_prompt
from jaxrnn.language.ids import Rows, after_start, checked_id, checked_rows, count_logits


class Generated(NamedTuple):
    """What `generate` returns. A row is filled with `stop` after its end, and is -1 where logits were NaN."""

    tokens: jax.Array  # [*batch, steps], without the prompt
    lengths: jax.Array  # [*batch], counting the stop token
    state: PyTree  # has yet to read the last token, so that token is the prompt that goes on from here


class Beams(NamedTuple):
    """What `beam_search` returns, best first. A beam that no sequence fills has a `log_prob` of -inf."""

    tokens: jax.Array  # [*batch, width, steps], without the prompt
    lengths: jax.Array  # [*batch, width], counting the stop token
    log_prob: jax.Array  # [*batch, width], given the prompt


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
    if _is_known(temperature) and not 0 <= temperature < math.inf:  # type: ignore[operator]
        raise ValueError(f"temperature must be finite and 0 or more, but is {temperature}.")
    if _is_known(top_p) and not 0 < top_p <= 1:  # type: ignore[operator]
        raise ValueError(f"top_p is a share of the probability and must be in (0, 1], but is {top_p}.")
    if _is_known(temperature) and temperature == 0:
        key = None
    elif key is None and any(option is not None for option in (temperature, top_k, top_p)):
        raise ValueError("temperature, top_k and top_p shape a random draw, so they need a key: pass key=.")
    prompt = checked_rows(model, prompts, lengths, state, context, start)
    return _generate(model, prompt, key, 1.0 if temperature is None else temperature, top_p, top_k, steps, start, stop)


def beam_search(
    model: Cell,
    prompts: ArrayLike,
    steps: int,
    *,
    width: int = 4,
    lengths: ArrayLike | None = None,
    start: int | None = None,
    stop: int | None = None,
    length_penalty: float = 0.0,
    state: PyTree = None,
    context: PyTree = None,
) -> Beams:
    """Keeps the `width` best continuations of each prompt at every step. Other arguments are as for `generate`.

    Beams are ranked by log_prob / length ** `length_penalty`. One that has stopped keeps its place
    until `width` others pass it.

    >>> count = jaxrnn.Embedding(jnp.roll(jnp.eye(4), 1, axis=1))
    >>> jaxrnn.language.beam_search(count, jnp.array([0]), 3, width=2).tokens[0].tolist()
    [1, 2, 3]
    """
    steps, start, stop = check_count("steps", steps, 0), checked_id("start", start), checked_id("stop", stop)
    width = check_count("width", width, 1)
    if length_penalty is None or (_is_known(length_penalty) and not math.isfinite(length_penalty)):
        raise ValueError(f"length_penalty must be a finite number, and 0 for none, but is {length_penalty}.")
    prompt = checked_rows(model, prompts, lengths, state, context, start)
    return _search(model, prompt, length_penalty, width, steps, start, stop)


def _is_known(value: Any) -> bool:
    return value is not None and not isinstance(value, jax.core.Tracer)


def _begin(model: Cell, prompt: Rows, start: int | None, stop: int | None) -> Turn:
    ids, lengths, state, context = prompt
    classes = count_logits(model, lengths.shape, context)
    if stop is not None and stop not in range(classes):
        raise ValueError(f"stop must be an id that the model scores, 0..{classes - 1}, but is {stop!r}.")
    if start is not None:
        ids, lengths = after_start(start, ids), lengths + 1
    return read_prompt(model, ids.astype(jnp.int32), lengths, state, context)


def _stops(tokens: jax.Array, stop: int | None) -> jax.Array:
    return jnp.zeros(tokens.shape, bool) if stop is None else tokens == stop


def _ended(tokens: jax.Array, stop: int | None) -> tuple[jax.Array, jax.Array]:
    """Tokens [time, ...] as [..., time], filled with `stop` after the first, and their lengths."""
    tokens = jnp.moveaxis(tokens, 0, -1)
    stops = _stops(tokens, stop).astype(jnp.int32)
    real = jnp.cumsum(stops, axis=-1) == stops
    return jnp.where(real, tokens, stop or 0), real.sum(-1, dtype=jnp.int32)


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
        return Turn(turn.state, token, turn.memory | _stops(token, stop)), token

    batch = prompt.lengths.shape
    turn = _begin(model, prompt, start, stop)._replace(memory=jnp.zeros(batch, bool))
    draws = None if key is None else jax.random.uniform(key, (steps, *batch, 1))
    done = None if stop is None else lambda turn: turn.memory
    turn, tokens = feed_back(model, turn, choose, steps, draws, prompt.context, done=done)
    return Generated(*_ended(tokens, stop), turn.state)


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


@functools.partial(jax.jit, static_argnames=("width", "steps", "start", "stop"))
def _search(
    model: Cell, prompt: Rows, length_penalty: jax.Array, width: int, steps: int, start: int | None, stop: int | None
) -> Beams:
    batch, axis = prompt.lengths.shape, prompt.lengths.ndim
    own = jax.lax.broadcasted_iota(jnp.int32, (*batch, width), axis)

    def pick(tree: PyTree, beams: jax.Array) -> PyTree:
        return jax.tree.map(
            lambda a: jnp.take_along_axis(a, jnp.expand_dims(beams, range(axis + 1, a.ndim)), axis), tree
        )

    def choose(turn: Turn, logits: jax.Array, _: None) -> tuple[Turn, tuple[jax.Array, jax.Array]]:
        scores, lengths, stopped = turn.memory
        classes = logits.shape[-1]
        terms = jax.nn.log_softmax(logits.astype(scores.dtype))
        stay = jnp.where(_stops(jax.lax.broadcasted_iota(jnp.int32, terms.shape, axis + 1), stop), 0, -jnp.inf)
        # A beam of probability 0 may have read an impossible token, so its logits count for nothing.
        terms = jnp.where((stopped | jnp.isneginf(scores))[..., None], stay, terms)
        candidates, lengths = scores[..., None] + terms, jnp.where(stopped, lengths, lengths + 1)
        ranks = candidates / (lengths ** jnp.asarray(length_penalty, scores.dtype))[..., None]
        best = jax.lax.top_k(jax.lax.collapse(jnp.where(jnp.isnan(ranks), jnp.inf, ranks), axis), width)[1]
        parents, scores = best // classes, pick(jax.lax.collapse(candidates, axis), best)
        tokens = jnp.where(jnp.isnan(scores), -1, best % classes)
        memory = scores, pick(lengths, parents), _stops(tokens, stop)
        # Parents are stored as offsets, so that the zeros of a skipped step leave each beam in its place.
        return Turn(pick(turn.state, parents), tokens, memory), (tokens, parents - own)

    def trace_back(beams: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tokens, offsets = pick(step, beams)
        return beams + offsets, tokens

    turn, context = jax.tree.map(
        lambda a: jnp.repeat(jnp.expand_dims(a, axis), width, axis),
        (_begin(model, prompt, start, stop), prompt.context),
    )
    scores = jnp.where(own == 0, 0, -jnp.inf).astype(float)
    turn = turn._replace(memory=(scores, jnp.zeros_like(scores), jnp.zeros(own.shape, bool)))
    done = None if stop is None else lambda turn: turn.memory[2]
    turn, history = feed_back(model, turn, choose, steps, None, context, done=done)
    return Beams(*_ended(jax.lax.scan(trace_back, own, history, reverse=True)[1], stop), turn.memory[0])
