"""Checks of single arguments. Each names the argument, what was expected and what came."""

from __future__ import annotations

import math
import numbers
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def shown(value: Any) -> str:
    """`value` in a few words, for a message."""
    if isinstance(value, jax.core.Tracer):
        return f"traced ({value.dtype} of shape {value.shape})"
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        return f"{value.dtype} of shape {value.shape}"
    text = repr(value)
    return text if len(text) <= 60 and "\n" not in text else f"of type {type(value).__name__}"


def check_count(name: str, value: Any, least: int) -> int:
    """`value` as a Python integer."""
    try:
        count = operator.index(value)
    except TypeError:
        count = None
    if count is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, but is {shown(value)}.")
    if count < least:
        raise ValueError(f"{name} must be at least {least}, but is {count}.")
    return count


def check_size(name: str, value: Any) -> Any:
    """The size of an axis, which is symbolic in an export."""
    return value if jax.export.is_symbolic_dim(value) else check_count(name, value, 0)


def check_number(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, but is {shown(value)}.")
    return float(value)


def check_positive(name: str, value: Any) -> None:
    if not 0 < check_number(name, value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {value}.")


def check_switch(name: str, value: Any) -> bool:
    """`value` as a boolean. Any text would count as true, "False" included."""
    if isinstance(value, bool):
        return value
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in (0, 1, None):
        raise TypeError(f"{name} must be True or False, and static under jit, but is {shown(value)}.")
    return bool(value)


def check_function(name: str, value: Any, example: str) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, such as {example}, but is {shown(value)}.")


def as_key(key: Any) -> jax.Array:
    """One typed key, from that or from the raw kind that `jax.random.PRNGKey` makes."""
    if isinstance(key, jax.Array | np.ndarray):
        if key.dtype == np.uint32 and key.ndim == 1:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.ndim:
            return key
    raise TypeError(f"key must be one key, as from jax.random.key(seed), but is {shown(key)}.")


def as_array(name: str, value: Any) -> Any:
    """A JAX array as it is, and other numbers as a NumPy array, which keeps all 64 bits for the checks to see."""
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct):
        return value
    if np.ma.is_masked(value):
        raise TypeError(f"{name} is a masked array, whose mask would be lost. Fill it, and keep the mask apart.")
    try:
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        array = jnp.asarray(value) if is_traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        fix = "From a pair that scan or pad returned, take one part; for rows of unequal length, use jaxrnn.pad."
        raise TypeError(f"{name} must be one array, but is {shown(value)}. {fix}") from error
    if array.dtype.kind in "USOMm":
        raise TypeError(f"{name} must be an array of numbers, but is {shown(value)}.")
    if isinstance(array, np.ndarray) and array.dtype == bool:
        return np.asarray(array.view(np.uint8) != 0)  # NumPy takes any byte but 0 as true, and XLA reads only one bit
    return array
