"""Losses over padded batches. Masked entries are never read, and do not count towards a mean."""

from __future__ import annotations

import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrnn import indices, masks, weights
from jaxrnn.checks import as_array

Reduction = Literal["mean", "sum", "none"]
SUM_TOLERANCE = 0.05  # of probabilities, which may have been rounded or kept in half precision


def cross_entropy(
    logits: ArrayLike,
    targets: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    reduction: Reduction = "mean",
    class_weights: ArrayLike | None = None,
    label_smoothing: float = 0.0,
) -> jax.Array:
    """-sum(p * log softmax(logits)) for each step, in nats.

    `logits` is [..., classes]. `targets` is integer labels [...] or probabilities [..., classes]. A label
    out of range, or probabilities that do not add up to 1, are an error, or make the loss NaN when traced.

    `label_smoothing` moves that share of p evenly to all classes (Szegedy et al., 2016). `class_weights`
    [classes] multiplies each class's term. The mean still divides by the number of real steps, where
    torch divides by the sum of their labels' weights.

    >>> logits = jnp.zeros((1, 3, 2))
    >>> round(float(jaxrnn.cross_entropy(logits, jnp.array([[0, 1, -1]]), mask=jnp.array([[1, 1, 0]]))), 4)
    0.6931
    """
    scores, targets = jnp.asarray(as_array("logits", logits)), as_array("targets", targets)
    if scores.ndim == 0 or scores.shape[-1] in (0, 1):
        raise ValueError(
            f"logits must have a last axis of two or more classes, but has shape {scores.shape}, for which the loss is "
            f"always 0, and targets has shape {targets.shape}. For yes or no, give the model two outputs."
        )
    steps, classes = scores.shape[:-1], scores.shape[-1]
    goals = jnp.asarray(targets)
    labelled = jnp.issubdtype(goals.dtype, jnp.integer)
    if goals.shape != (steps if labelled else scores.shape):
        raise ValueError(
            f"For logits of shape {scores.shape}, targets must be integer labels of shape {steps} or floating-point "
            f"probabilities of shape {scores.shape}, but are {goals.dtype} of shape {goals.shape}."
        )
    real = _real_entries(mask, steps)
    if indices.is_concrete((targets, mask)):
        _check_targets(np.asarray(targets), classes, labelled, True if mask is None else np.asarray(mask, bool))

    dtype = weights.widened(scores, () if labelled else goals)
    scores, goals = _read(real, scores, dtype), _without_masked(real, goals)
    log_probabilities = jax.nn.log_softmax(scores)
    shares = goals
    if labelled:
        chosen = jax.lax.broadcasted_iota(indices.as_index(goals).dtype, scores.shape, len(steps))
        shares = chosen == indices.as_index(goals)[..., None]
    shares = _reshared(shares.astype(dtype), class_weights, label_smoothing)
    impossible = (shares == 0) & jnp.isneginf(log_probabilities)
    losses = -(shares * jnp.where(impossible, 0, log_probabilities)).sum(-1)
    valid = indices.in_range(goals, classes) if labelled else ~_is_improper(goals.astype(dtype))
    valid = valid if real is None else masks.select(real, valid, True)
    return _reduce(masks.spoil(valid, losses), mask, reduction)


def _check_targets(targets: np.ndarray, classes: int, labelled: bool, real: Any) -> None:
    if labelled:
        indices.check_range("targets", targets, classes, "Leave padding out with mask.", lambda: real)
        return
    expected = "targets with the shape of logits must be probabilities, which are 0 or more and add up to 1"
    fix = "The order is (logits, targets), labels are integers, and padding is left out with mask."
    with np.errstate(invalid="ignore", over="ignore"), np.printoptions(precision=3, threshold=6, linewidth=120):
        indices.refuse_any(expected, targets, _is_improper(targets.astype(float)), real, fix)


def _is_improper(shares: Any) -> Any:
    return (shares < -SUM_TOLERANCE).any(-1) | (abs(shares.sum(-1) - 1) > SUM_TOLERANCE)


def _reshared(shares: jax.Array, class_weights: ArrayLike | None, smoothing: float) -> jax.Array:
    """What each class's log-probability is multiplied by."""
    classes = shares.shape[-1]
    if indices.is_concrete(smoothing) and not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing is a share and must be in [0, 1], but is {smoothing}.")
    if not indices.is_concrete(smoothing) or smoothing:
        share = jnp.asarray(smoothing, shares.dtype)
        shares = masks.spoil((share >= 0) & (share <= 1), (1 - share) * shares + share / classes)
    if class_weights is None:
        return shares
    factors = jnp.asarray(as_array("class_weights", class_weights), shares.dtype)
    if factors.shape != (classes,):
        raise ValueError(f"class_weights must have one entry a class, {(classes,)}, but has shape {factors.shape}.")
    if indices.is_concrete(class_weights) and not all(0 <= w < math.inf for w in np.asarray(class_weights)):
        raise ValueError("class_weights must be finite and 0 or more. Give a class that never occurs the weight 0.")
    return shares * jnp.broadcast_to(masks.spoil(factors >= 0, factors), shares.shape)


def l1_loss(
    predictions: ArrayLike, targets: ArrayLike, *, mask: ArrayLike | None = None, reduction: Reduction = "mean"
) -> jax.Array:
    """|predictions - targets|, whose gradient at 0 is 0.

    >>> float(jaxrnn.l1_loss(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    2.0
    """
    errors = _errors(predictions, targets, mask)
    return _reduce(errors * jnp.sign(errors), mask, reduction)


def l2_loss(
    predictions: ArrayLike, targets: ArrayLike, *, mask: ArrayLike | None = None, reduction: Reduction = "mean"
) -> jax.Array:
    """(predictions - targets) squared, with no factor of a half.

    >>> float(jaxrnn.l2_loss(jnp.array([1.0, 5.0]), jnp.array([2.0, 2.0])))
    5.0
    """
    errors = _errors(predictions, targets, mask)
    return _reduce(jnp.square(errors), mask, reduction)


def _errors(predictions: ArrayLike, targets: ArrayLike, mask: ArrayLike | None) -> jax.Array:
    predicted, wanted = as_array("predictions", predictions), as_array("targets", targets)
    if predicted.shape != wanted.shape:
        raise ValueError(
            f"predictions and targets must have the same shape, but have {predicted.shape} and {wanted.shape}. "
            "They are never broadcast: add or drop the axis of size 1 yourself."
        )
    dtype = weights.widened(predicted, wanted)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(f"predictions and targets must be real, but are {dtype}. Stack the real and imaginary parts.")
    real = _real_entries(mask, predicted.shape)
    return _read(real, predicted, dtype) - _read(real, wanted, dtype)


def _read(real: jax.Array | None, values: Any, dtype: jnp.dtype) -> jax.Array:
    """The real entries of `values` as `dtype`. The others go first, so that `jax.debug_nans` never sees them."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        values = values.astype(dtype)  # before JAX narrows them to 32 bits
    return jnp.asarray(_without_masked(real, values), dtype)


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


def _reduce(losses: jax.Array, mask: ArrayLike | None, reduction: Reduction) -> jax.Array:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
    real = _real_entries(mask, losses.shape)
    if mask is not None and (sound := masks.are_flags(mask)) is not None:
        losses = masks.spoil(sound, losses)
    losses = _without_masked(real, losses)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    real = jnp.array(True) if real is None else real
    count = real.sum().astype(losses.dtype) * jnp.asarray(math.prod(losses.shape[real.ndim :]), losses.dtype)
    return losses.sum() / jnp.maximum(count, 1)
