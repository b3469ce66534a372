"""What the built-in layers share: drawing weights, checking an input against them, and their types."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Initializer = Callable[..., jax.Array]

GLOROT = jax.nn.initializers.glorot_uniform()
ORTHOGONAL = jax.nn.initializers.orthogonal()
ZEROS = jax.nn.initializers.zeros


def check_sizes(layer: str, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{layer}.init: {name} must be an integer, but is {size!r}.")
        if operator.index(size) < 1:
            raise ValueError(f"{layer}.init: {name} must be at least 1, but is {size}.")


def draw(initializer: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Draws in float32 or wider, since an orthogonal matrix cannot be made in half precision."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    return initializer(key, shape, widened(dtype)).astype(dtype)


def draw_gates(
    layer: str,
    key: jax.Array,
    gates: int,
    input_size: int,
    hidden_size: int,
    initializers: tuple[Initializer, Initializer, Initializer | None],
    dtype: DTypeLike,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Input weight (in, gates * H), state weight (H, gates * H) and bias (gates * H,).

    Each gate's matrices are drawn alone, so that each is orthogonal or scaled by its own fan. The bias
    is drawn whole, so that its initialiser can tell the gates apart.
    """
    check_sizes(layer, input_size=input_size, hidden_size=hidden_size)
    input_init, state_init, bias_init = initializers
    input_key, state_key, bias_key = jax.random.split(key, 3)

    def matrix(initializer: Initializer, key: jax.Array, rows: int) -> jax.Array:
        blocks = [draw(initializer, gate_key, (rows, hidden_size), dtype) for gate_key in jax.random.split(key, gates)]
        return jnp.concatenate(blocks, axis=1)

    bias = None if bias_init is None else draw(bias_init, bias_key, (gates * hidden_size,), dtype)
    return matrix(input_init, input_key, input_size), matrix(state_init, state_key, hidden_size), bias


def check_input(layer: Any, x: Any, weight: jax.Array) -> None:
    """Raises unless `x` is a vector that `weight` can multiply."""
    name = type(layer).__name__
    if not hasattr(x, "shape"):
        raise TypeError(f"{name} takes one array a step, but got {jax.tree.structure(x)}. Join or select its parts.")
    if x.shape != weight.shape[:1]:
        raise ValueError(
            f"{name} was built for inputs of shape {weight.shape[:1]}, but one step's input has shape {x.shape}. "
            "Features are the last axis of xs, and a layer's input_size is the size of the output before it."
        )


def promoted(*trees: Any) -> jnp.dtype:
    """The type that all the arrays in `trees` promote to."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*jax.tree.leaves(trees))


def widened(*trees: Any) -> jnp.dtype:
    """`promoted`, and at least float32: a half-precision state stops accumulating."""
    return promoted(trees, jnp.float32)


def cast(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), tree)


def affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x @ weight if bias is None else x @ weight + bias
