"""Making masks and reset flags, and applying a mask to an array."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrnn import indices
from jaxrnn.checks import as_array, check_size, check_switch


def length_mask(lengths: ArrayLike, steps: int, *, time_major: bool = False) -> jax.Array:
    """True at the first `lengths` steps of each row: [*batch, steps], or [steps, *batch] with `time_major`.

    A traced length outside 0..steps keeps its whole row, so that the NaN which `scan` gives that row
    reaches the loss.

    >>> jaxrnn.length_mask(jnp.array([1, 2]), 3).tolist()
    [[True, False, False], [True, True, False]]
    """
    steps = check_size("length_mask(lengths, steps): steps, the size of the time axis,", steps)
    lengths = as_array("lengths", lengths)
    check_lengths(lengths, steps)
    lengths = as_lengths(lengths)[..., None]
    times = jax.lax.broadcasted_iota(lengths.dtype, (*lengths.shape[:-1], steps), lengths.ndim - 1)
    mask = (times < lengths) | (lengths < 0)
    return jnp.moveaxis(mask, -1, 0) if check_switch("time_major", time_major) else mask


def resets_from_dones(
    dones: ArrayLike, previous_done: ArrayLike | None = None, *, time_major: bool = False
) -> jax.Array:
    """Turns flags that mark each episode's last step into `resets`, which mark its first.

    `dones` is [*batch, time], or [time, *batch] with `time_major`. `previous_done` is [*batch]: the last
    flags of the chunk before this one.

    >>> jaxrnn.resets_from_dones(jnp.array([0, 1, 0, 0]), False).tolist()
    [False, False, True, False]
    """
    flags = as_flags("dones", dones)
    if flags.ndim == 0:
        raise ValueError("dones must have a time axis, but is a scalar. For jaxrnn.step, pass the last done as resets.")
    flags = flags if time_major else jnp.moveaxis(flags, -1, 0)
    first = as_flags("previous_done", False if previous_done is None else previous_done)
    if first.shape not in ((), flags.shape[1:]):
        raise ValueError(f"previous_done must have the batch shape {flags.shape[1:]}, but has shape {first.shape}.")
    resets = jnp.concatenate([jnp.broadcast_to(first, (1, *flags.shape[1:])), flags])[:-1]
    return resets if time_major else jnp.moveaxis(resets, 0, -1)


def check_lengths(lengths: Any, steps: int) -> None:
    indices.check_range("lengths", lengths, steps + 1, f"The time axis has {steps} steps: is time_major right?")


def as_lengths(lengths: Any) -> jax.Array:
    lengths = jnp.asarray(lengths)
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"lengths must be integers, but are {lengths.dtype}. Pass flags for each step as mask.")
    return indices.as_index(lengths)


def check_flags(name: str, flags: Any) -> None:
    """Raises if concrete flags hold anything but 0 and 1, as weights or segment ids would."""
    if getattr(flags, "dtype", None) != np.bool_ and indices.is_concrete(flags):
        values = np.asarray(flags)
        for value in values[(values != 0) & (values != 1)][:1]:
            raise ValueError(f"{name} must hold only booleans, or 0 and 1, but holds {value}.")


def as_flags(name: str, flags: Any) -> jax.Array:
    flags = as_array(name, flags)
    check_flags(name, flags)
    return jnp.asarray(flags).astype(bool)


def are_flags(flags: Any) -> jax.Array | None:
    """Where `flags` is 0 or 1, which is `check_flags` for traced values. None if its type can hold nothing else."""
    flags = jnp.asarray(flags)
    return None if flags.dtype == bool else (flags == 0) | (flags == 1)


def select(mask: jax.Array, chosen: jax.Array, other: Any) -> jax.Array:
    """`chosen` where `mask`, which covers its leading axes, is set, and `other` elsewhere."""
    mask = jnp.expand_dims(mask, range(mask.ndim, chosen.ndim))
    return jnp.where(mask, chosen, jnp.zeros((), chosen.dtype) if other is None else other)


def spoil(valid: jax.Array, values: jax.Array) -> jax.Array:
    """NaN, in values and in gradients, wherever `valid`, which covers the leading axes, is not set."""
    if not jnp.issubdtype(values.dtype, jnp.inexact):
        return values
    # A NaN written as a constant would stop `jax.debug_nans` under `jax.disable_jit`, even on valid data.
    factor = jnp.sqrt(jnp.where(valid, np.float32(1), np.float32(-1))).astype(values.dtype)
    return values * jnp.expand_dims(factor, range(valid.ndim, values.ndim))
