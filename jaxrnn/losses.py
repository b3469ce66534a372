"""Losses over padded batches. Masked entries are never read, and do not count towards a mean."""

from __future__ import annotations

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrnn import indices, masks, weights

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, mask: ArrayLike | None = None, reduction: Reduction = "mean"
) -> jax.Array:
    """-sum(p * log softmax(logits)) for each step, in nats.

    `logits` is [..., classes]. `targets` is integer labels [...] or probabilities [..., classes]. A label
    out of range is an error, or makes the loss NaN when it is traced.

    >>> logits = jnp.zeros((1, 3, 2))
    >>> round(float(jaxrnn.cross_entropy(logits, jnp.array([[0, 1, -1]]), mask=jnp.array([[1, 1, 0]]))), 4)
    0.6931
    """
    scores = jnp.asarray(logits)
    if scores.ndim == 0:
        raise ValueError("logits must have a last axis of classes, but is a scalar.")
    steps, classes = scores.shape[:-1], scores.shape[-1]
    goals = jnp.asarray(targets)
    labelled = jnp.issubdtype(goals.dtype, jnp.integer)
    if goals.shape != (steps if labelled else scores.shape):
        raise ValueError(
            f"For logits of shape {scores.shape}, targets must be integer labels of shape {steps} or floating-point "
            f"probabilities of shape {scores.shape}, but are {goals.dtype} of shape {goals.shape}."
        )
    real = _real_entries(mask, steps)
    if labelled and indices.is_concrete(mask):
        marked = True if mask is None else np.asarray(mask, bool)[(..., *[None] * (len(steps) - np.ndim(mask)))]
        indices.check_range("targets", targets, classes, "Leave padding out with mask.", lambda: marked)

    dtype = weights.widened(scores, () if labelled else goals)
    scores, goals = _without_masked(real, scores.astype(dtype)), _without_masked(real, goals)
    log_probabilities = jax.nn.log_softmax(scores)
    if labelled:
        chosen = jax.lax.broadcasted_iota(indices.as_index(goals).dtype, scores.shape, len(steps))
        picked = jnp.where(chosen == indices.as_index(goals)[..., None], log_probabilities, 0)
        losses = masks.spoil(indices.in_range(goals, classes), -picked.sum(-1))
    else:
        impossible = (goals == 0) & jnp.isneginf(log_probabilities)
        losses = -(goals.astype(dtype) * jnp.where(impossible, 0, log_probabilities)).sum(-1)
    return _reduce(losses, real, reduction)


def l1_loss(
    predictions: ArrayLike, targets: ArrayLike, *, mask: ArrayLike | None = None, reduction: Reduction = "mean"
) -> jax.Array:
    """|predictions - targets|, whose gradient at 0 is 0.

    >>> float(jaxrnn.l1_loss(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    2.0
    """
    errors, real = _errors(predictions, targets, mask)
    return _reduce(errors * jnp.sign(errors), real, reduction)


def l2_loss(
    predictions: ArrayLike, targets: ArrayLike, *, mask: ArrayLike | None = None, reduction: Reduction = "mean"
) -> jax.Array:
    """(predictions - targets) squared, with no factor of a half.

    >>> float(jaxrnn.l2_loss(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    5.0
    """
    errors, real = _errors(predictions, targets, mask)
    return _reduce(jnp.square(errors), real, reduction)


def _errors(predictions: ArrayLike, targets: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array | None]:
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"predictions and targets must have the same shape, but have {predictions.shape} and {targets.shape}. "
            "They are never broadcast: add or drop the axis of size 1 yourself."
        )
    dtype = weights.widened(predictions, targets)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"predictions and targets must be real, but are {dtype}. Stack the real and imaginary parts.")
    real = _real_entries(mask, predictions.shape)
    return _without_masked(real, predictions.astype(dtype) - targets.astype(dtype)), real


def _real_entries(mask: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array | None:
    if mask is None:
        return None
    real = masks.as_flags("mask", mask)
    if real.shape != shape[: real.ndim]:
        raise ValueError(
            f"mask must cover the leading axes of the losses, whose shape is {shape}, but has shape {real.shape}. "
            "For lengths, use jaxrnn.length_mask."
        )
    return real


def _without_masked(real: jax.Array | None, values: jax.Array) -> jax.Array:
    return values if real is None else masks.select(real, values, None)


def _reduce(losses: jax.Array, real: jax.Array | None, reduction: Reduction) -> jax.Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
    losses = _without_masked(real, losses)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    real = jnp.array(True) if real is None else real
    count = real.sum().astype(losses.dtype) * jnp.asarray(math.prod(losses.shape[real.ndim :]), losses.dtype)
    return losses.sum() / jnp.maximum(count, 1)
