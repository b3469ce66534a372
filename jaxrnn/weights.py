"""What the built-in layers share: drawing weights, checking an input against them, and their types."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn.initializers import Chrono
from jaxrnn.layers.frozen import thawed

Initializer = Callable[..., jax.Array]

GLOROT = jax.nn.initializers.glorot_uniform()
ORTHOGONAL = jax.nn.initializers.orthogonal()
ZEROS = jax.nn.initializers.zeros


class Options(TypedDict, total=False):
    """What a cell's `init` takes besides its own options. `state_init` draws what multiplies the state."""

    use_bias: bool
    dtype: DTypeLike
    input_init: Initializer
    state_init: Initializer
    bias_init: Initializer


DEFAULTS = Options(use_bias=True, dtype=jnp.float32, input_init=GLOROT, state_init=ORTHOGONAL, bias_init=ZEROS)


def settled(layer: str, options: Options, **defaults: Initializer | None) -> Options:
    """`options`, completed from `defaults` and then `DEFAULTS`. A default of None says that there is no such option."""
    known = {name: value for name, value in (DEFAULTS | defaults).items() if value is not None}
    for unknown in sorted(options.keys() - known.keys()):
        raise TypeError(f"{layer}.init has no option {unknown!r}; besides its own, it takes {', '.join(known)}.")
    return known | options  # type: ignore[return-value]


def check_sizes(layer: str, **sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{layer}.init: {name} must be an integer, but is {size!r}.")
        if operator.index(size) < 1:
            raise ValueError(f"{layer}.init: {name} must be at least 1, but is {size}.")


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number, but is {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, but is {value}.")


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
    """Input weight (in, gates * H), state weight (H, gates * H) and bias (gates * H,)."""
    input_init, state_init, bias_init = initializers
    options = Options(dtype=dtype, input_init=input_init, state_init=state_init, use_bias=bias_init is not None)
    return draw_cell(layer, key, gates, input_size, hidden_size, options | Options(bias_init=bias_init or ZEROS))


def draw_cell(
    layer: str,
    key: jax.Array,
    gates: int,
    input_size: int,
    hidden_size: int,
    options: Options,
    state_shape: tuple[int, ...] | None = None,
) -> tuple[jax.Array, Any, jax.Array | None]:
    """Input weight, state weight and bias, from `settled` options. There is no state weight without a `state_init`.

    Each gate's matrices are drawn alone, so that each is orthogonal or scaled by its own fan; `state_shape` is
    that of one gate's, by default (H, H). The bias is drawn whole, so that its initialiser can tell the gates apart.
    """
    check_sizes(layer, input_size=input_size, hidden_size=hidden_size)
    input_key, state_key, bias_key = jax.random.split(key, 3)
    dtype, bias_init, state_weight, bias = options["dtype"], options["bias_init"], None, None

    def matrix(initializer: Initializer, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        blocks = [draw(initializer, gate_key, shape, dtype) for gate_key in jax.random.split(key, gates)]
        return jnp.concatenate(blocks, axis=-1)

    if "state_init" in options:
        state_weight = matrix(options["state_init"], state_key, state_shape or (hidden_size, hidden_size))
    if isinstance(bias_init, Chrono):
        bias_init = bias_init.for_cell(layer)
    if options["use_bias"]:
        bias = draw(bias_init, bias_key, (gates * hidden_size,), dtype)
    return matrix(options["input_init"], input_key, (input_size, hidden_size)), state_weight, bias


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
        return jnp.result_type(*jax.tree.leaves(thawed(trees)))


def widened(*trees: Any) -> jnp.dtype:
    """`promoted`, and at least float32: a half-precision state stops accumulating."""
    return promoted(trees, jnp.float32)


def cast(tree: Any, dtype: DTypeLike) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), thawed(tree))


def prepared(cell: Any, state: Any, x: Any) -> tuple[Any, Any, jax.Array, jnp.dtype]:
    """Checks `x`, and returns `cell`, `state` and `x` in the type to compute in, and then the type of the output."""
    check_input(cell, x, cell.input_weight)
    output_type = promoted(cell, x)
    cell, state, x = cast((cell, state, x), widened(cell, state, x))
    return cell, state, x, output_type


def affine(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x @ weight if bias is None else x @ weight + bias
