"""Continuing a prompt by beam search."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxrnn.cell import Cell, PyTree
from jaxrnn.checks import check_count
from jaxrnn.feedback import Turn, feed_back
from jaxrnn.language.decoding import begin, ended, is_known, is_stop
from jaxrnn.language.ids import Rows, checked_id, checked_rows


class Beams(NamedTuple):
    """What `beam_search` returns, best first. A beam that no sequence fills has a `log_prob` of -inf."""

    tokens: jax.Array  # [*batch, width, steps], without the prompt
    lengths: jax.Array  # [*batch, width], counting the stop token
    log_prob: jax.Array  # [*batch, width], given the prompt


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
    if length_penalty is None or (is_known(length_penalty) and not math.isfinite(length_penalty)):
        raise ValueError(f"length_penalty must be a finite number, and 0 for none, but is {length_penalty}.")
    prompt = checked_rows(model, prompts, lengths, state, context, start)
    return _search(model, prompt, length_penalty, width, steps, start, stop)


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
        stay = jnp.where(is_stop(jax.lax.broadcasted_iota(jnp.int32, terms.shape, axis + 1), stop), 0, -jnp.inf)
        # A beam of probability 0 may have read an impossible token, so its logits count for nothing.
        terms = jnp.where((stopped | jnp.isneginf(scores))[..., None], stay, terms)
        candidates, lengths = scores[..., None] + terms, jnp.where(stopped, lengths, lengths + 1)
        ranks = candidates / (lengths ** jnp.asarray(length_penalty, scores.dtype))[..., None]
        best = jax.lax.top_k(jax.lax.collapse(jnp.where(jnp.isnan(ranks), jnp.inf, ranks), axis), width)[1]
        parents, scores = best // classes, pick(jax.lax.collapse(candidates, axis), best)
        tokens = jnp.where(jnp.isnan(scores), -1, best % classes)
        memory = scores, pick(lengths, parents), is_stop(tokens, stop)
        # Parents are stored as offsets, so that the zeros of a skipped step leave each beam in its place.
        return Turn(pick(turn.state, parents), tokens, memory), (tokens, parents - own)

    def trace_back(beams: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tokens, offsets = pick(step, beams)
        return beams + offsets, tokens

    turn, context = jax.tree.map(
        lambda a: jnp.repeat(jnp.expand_dims(a, axis), width, axis),
        (begin(model, prompt, start, stop), prompt.context),
    )
    scores = jnp.where(own == 0, 0, -jnp.inf).astype(float)
    turn = turn._replace(memory=(scores, jnp.zeros_like(scores), jnp.zeros(own.shape, bool)))
    done = None if stop is None else lambda turn: turn.memory[2]
    turn, history = feed_back(model, turn, choose, steps, None, context, done=done)
    return Beams(*ended(jax.lax.scan(trace_back, own, history, reverse=True)[1], stop), turn.memory[0])
