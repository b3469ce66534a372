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
        refuse_any(f"{name} must be in 0..{stop - 1}", values, (values < 0) | (values >= stop), real(), fix)


def check_fits(name: str, values: Any, real: Callable[[], Any] = lambda: True) -> None:
    """Raises if NumPy integers that `real()` marks would wrap round in the narrower type that JAX gives them."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu" and values.dtype.itemsize == 8:
        dtype = jax.dtypes.canonicalize_dtype(values.dtype)
        if (wrapped := values.astype(dtype) != values).any():
            fix = "Convert it to floats, shift or scale it, or turn on jax_enable_x64."
            refuse_any(f"{name} must fit {dtype}", values, wrapped, real(), fix)


def refuse_any(expected: str, values: np.ndarray, wrong: np.ndarray, real: Any, fix: str) -> None:
    """Raises for the first of `values` that is `wrong` and that `real`, which covers the leading axes, marks."""
    real = np.expand_dims(real, tuple(range(np.ndim(real), wrong.ndim)))
    for index in np.argwhere(wrong & real)[:1].tolist():
        place = f" at {index}" if index else ""
        raise ValueError(f"{expected}, but got {values[*index]}{place}. {fix}")


def in_range(values: jax.Array, stop: Any) -> jax.Array:
    """Where 0 <= values < stop, even if `stop` does not fit the type of `values`."""
    values = as_index(values)
    return (values >= 0) & (values < stop)


def as_index(values: jax.Array) -> jax.Array:
    """`values` as signed integers of 32 bits or more. What does not fit turns negative."""
    return values.astype(jnp.int64 if values.dtype.itemsize == 8 else jnp.int32)
