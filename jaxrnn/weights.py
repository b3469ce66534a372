"""What the built-in layers share: drawing weights, checking their shapes and an input against them, and their types."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrnn.checks import as_key, check_count, check_switch, shown
from jaxrnn.initializers import Chrono
from jaxrnn.layers.frozen import thawed
from jaxrnn.signatures import check_signature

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
        raise TypeError(
            f"{layer}.init has no option {unknown!r}; besides its own, it takes {', '.join(known)}. "
            "For several layers, two directions or dropout between layers, use Stack.init."
        )
    return known | options  # type: ignore[return-value]


def check_sizes(layer: str, **sizes: Any) -> None:
    for name, size in sizes.items():
        check_count(f"{layer}.init: {name}", size, 1)


def split(key: jax.Array, count: int = 2) -> jax.Array:
    return jax.random.split(as_key(key), count)


def draw(initializer: Initializer, key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Draws in float32 or wider, since an orthogonal matrix cannot be made in half precision."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"dtype must be a floating-point type, but is {jnp.dtype(dtype)}.")
    name = "An initialiser, such as jax.nn.initializers.normal() with its parentheses,"
    check_signature(name, initializer, "key", "shape", "dtype")
    values = initializer(as_key(key), shape, widened(dtype))
    if getattr(values, "shape", None) != shape:
        raise TypeError(f"{name} must return an array of the shape asked for, {shape}, but this is {shown(values)}.")
    return values.astype(dtype)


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
    input_key, state_key, bias_key = split(key, 3)
    dtype, bias_init, state_weight, bias = options["dtype"], options["bias_init"], None, None

    def matrix(initializer: Initializer, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        blocks = [draw(initializer, gate_key, shape, dtype) for gate_key in jax.random.split(key, gates)]
        return jnp.concatenate(blocks, axis=-1)

    if "state_init" in options:
        state_weight = matrix(options["state_init"], state_key, state_shape or (hidden_size, hidden_size))
    if isinstance(bias_init, Chrono):
        bias_init = bias_init.for_cell(layer)
    if check_switch("use_bias", options["use_bias"]):
        bias = draw(bias_init, bias_key, (gates * hidden_size,), dtype)
    return matrix(options["input_init"], input_key, (input_size, hidden_size)), state_weight, bias


def shaped(axes: str, **field_options: Any) -> Any:
    """Marks a weight with its axes, such as "in, 4H". A name stands for one size in all the weights of a layer."""
    return dataclasses.field(metadata={"axes": axes}, **field_options)


def check_shapes(layer: Any) -> None:
    """Raises unless the `shaped` weights of `layer` fit each other. Some that do not would broadcast."""
    wanted = {f.name: f.metadata["axes"] for f in dataclasses.fields(layer) if "axes" in f.metadata}
    shapes = {name: getattr(w, "shape", ()) for name in wanted if (w := getattr(layer, name)) is not None}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        axes = re.findall(r"(\d*)(\w+)", wanted[name])
        if len(shape) != len(axes) or any(
            size != int(blocks or 1) * sizes.setdefault(axis, size // int(blocks or 1))
            for size, (blocks, axis) in zip(shape, axes, strict=True)
        ):
            raise ValueError(
                f"{type(layer).__name__} takes the arrays {', '.join(f'{n} ({wanted[n]})' for n in shapes)}, but their "
                f"shapes are {', '.join(map(str, shapes.values()))}. Transpose torch's matrices, or use an importer."
            )


def check_input(layer: Any, x: Any, weight: jax.Array) -> None:
    """Raises unless the weights of `layer` fit each other, and `x` is a vector that `weight` can multiply."""
    check_shapes(layer)
    name = type(layer).__name__
    if not hasattr(x, "shape"):
        raise TypeError(
            f"{name} takes one array a step, but got {jax.tree.structure(x)}. "
            "Join or select its parts; a list of sequences goes through jaxrnn.pad."
        )
    if x.shape != weight.shape[:1]:
        fix = "Features are the last axis of xs, and a layer's input_size is the size of the output before it."
        raise ValueError(
            f"{name} was built for inputs of shape {weight.shape[:1]}, but one step's input has shape {x.shape}. "
            + ("A layer is called on one example: for a batch, use jaxrnn.step." if len(x.shape) > 1 else fix)
        )


def promoted(*trees: Any) -> jnp.dtype:
    """The type that all the arrays in `trees` promote to."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*jax.tree.leaves(thawed(trees)))


def widened(*trees: Any) -> jnp.dtype:
    """`promoted`, and at least float32: a half-precision state stops accumulating."""
    return promoted(trees, jnp.float32)


def at_least_float32(array: jax.Array) -> jax.Array:
    """Half precision as float32, and any other type as it is."""
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4
    return array.astype(jnp.float32) if is_narrow else array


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
