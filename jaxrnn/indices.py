"""Integers that must lie in a range: ids, labels and lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_concrete(tree: Any) -> bool:
    """Whether this process can read every value in `tree` now."""
    return not any(
        isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) or not getattr(leaf, "is_fully_addressable", True)
        for leaf in jax.tree.leaves(tree)
    )


def check_range(name: str, values: Any, stop: int, fix: str, real: Callable[[], Any] = lambda: True) -> None:
    """Raises if a concrete integer that `real()` marks is outside 0 .. stop - 1."""
    if not is_concrete(values) or jax.export.is_symbolic_dim(stop):
        return
    values = np.asarray(values)
    if values.dtype.kind in "iu" and values.size and (values.min() < 0 or values.max() >= stop):
        for index in np.argwhere(((values < 0) | (values >= stop)) & real())[:1].tolist():
            place = f" at {index}" if index else ""
            raise ValueError(f"{name} must be in 0..{stop - 1}, but got {values[*index]}{place}. {fix}")


def in_range(values: jax.Array, stop: Any) -> jax.Array:
    """Where 0 <= values < stop, even if `stop` does not fit the type of `values`."""
    values = as_index(values)
    return (values >= 0) & (values < stop)


def as_index(values: jax.Array) -> jax.Array:
    """`values` as signed integers of 32 bits or more. What does not fit turns negative."""
    return values.astype(jnp.int64 if values.dtype.itemsize == 8 else jnp.int32)
