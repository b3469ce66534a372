"""Cells made from plain functions, and so from the modules of other libraries."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import serialization

from jaxrnn.cell import EXTRAS, Cell, PyTree, call_declared, static
from jaxrnn.pickling import KeepsFunctions
from jaxrnn.signatures import check_signature, check_state_comes_first


@jax.tree_util.register_static
class Constant(KeepsFunctions):
    """A leaf of `params` that is not an array, hidden in the tree's structure."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and type(self.value) is type(other.value) and self.value == other.value

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)


# Flax saves only arrays, and restores the rest from the model that it is given.
serialization.register_serialization_state(Constant, lambda constant: {}, lambda constant, _: constant)


def _hide_constants(params: PyTree) -> PyTree:
    arrays = jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct
    return jax.tree.map(lambda leaf: leaf if isinstance(leaf, arrays) else Constant(leaf), params)


def show_constants(params: PyTree) -> PyTree:
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, Constant) else leaf,
        params,
        is_leaf=lambda node: isinstance(node, Constant),
    )


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _call_pure(function: Callable[..., Any], params: PyTree, args: tuple[Any, ...], extras: dict[str, Any]) -> Any:
    """Raises if a module in `params` updates itself, since every row and step would start from its old values."""
    params = show_constants(params)
    modules = jax.tree.leaves(params, is_leaf=lambda node: not isinstance(node, dict | list | tuple))
    before = [(module, jax.tree.leaves(module)) for module in modules]
    watched = [pair for pair in before if _still_holds(*pair)]  # some classes make new leaves at each flattening
    result = call_declared(function, name_of(function), (params, *args), extras)
    for module, leaves in watched:
        if not _still_holds(module, leaves):
            raise TypeError(
                f"{type(module).__name__} updates its own variables, as NNX's Dropout and BatchNorm do, but a step "
                "must be pure. Use jaxrnn.Dropout or jaxrnn.LayerNorm, and keep what changes in the state."
            )
    return result


def _still_holds(module: PyTree, leaves: list[Any]) -> bool:
    return [*map(id, leaves)] == [*map(id, jax.tree.leaves(module))]


class FunctionCell(Cell):
    """What `as_cell` returns."""

    params: PyTree
    step: Callable[..., tuple[PyTree, PyTree]] = static()
    start: Callable[[PyTree], PyTree] = static()
    input_rank: PyTree = static(default=1)

    def initial_state(self) -> PyTree:
        return self.start(show_constants(self.params))

    def __call__(self, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
        return _call_pure(self.step, self.params, (state, x), extras)


class FunctionLayer(Cell):
    """What `as_layer` returns."""

    params: PyTree
    apply: Callable[..., PyTree] = static()
    input_rank: PyTree = static(default=1)

    def __call__(self, state: tuple[()], x: PyTree, **extras: Any) -> tuple[tuple[()], PyTree]:
        return state, _call_pure(self.apply, self.params, (x,), extras)


def as_cell(
    step: Callable[..., tuple[PyTree, PyTree]],
    params: PyTree,
    start: Callable[[PyTree], PyTree],
    *,
    input_rank: PyTree = 1,
) -> FunctionCell:
    """A cell from `step(params, state, x) -> (state, y)` and `start(params) -> state`.

    `step` may declare extras. The leaves of `params` that are not arrays are static.

    >>> decay = jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, jnp.array(0.5), lambda w: 0.0, input_rank=0)
    >>> jaxrnn.scan(decay, jnp.ones(3))[1].tolist()
    [1.0, 1.5, 1.75]
    """
    check_signature("as_cell(step, params, start): step", step, "params", "state", "x", optional=EXTRAS)
    check_signature("as_cell(step, params, start): start", start, "params")
    check_state_comes_first("as_cell's step", step)
    return FunctionCell(_hide_constants(params), step, start, input_rank)


def as_layer(apply: Callable[..., PyTree], params: PyTree, *, input_rank: PyTree = 1) -> FunctionLayer:
    """A layer without a state from `apply(params, x) -> y`, which may declare extras.

    >>> scale = jaxrnn.as_layer(lambda w, x: w * x, jnp.array([2.0, 3.0]))
    >>> jaxrnn.step(scale, jnp.ones(2))[1].tolist()
    [2.0, 3.0]
    """
    check_signature("as_layer(apply, params): apply", apply, "params", "x", optional=EXTRAS)
    return FunctionLayer(_hide_constants(params), apply, input_rank)


def _apply_callable(function: Callable[..., PyTree], x: PyTree, **extras: Any) -> PyTree:
    return call_declared(function, name_of(function), (x,), extras)


def wrapped_function(layer: Any) -> Any:
    """What `wrap_function` made `layer` of, or None."""
    is_wrapped = type(layer) is FunctionLayer and layer.apply is _apply_callable
    return show_constants(layer.params) if is_wrapped else None


def wrap_function(layer: Any) -> Any:
    """A plain function or a callable pytree as a layer whose input rank is unknown; anything else as it is."""
    if isinstance(layer, type):
        raise TypeError(f"{layer.__name__} is a class, not a layer. Draw one with {layer.__name__}.init(key, ...).")
    if isinstance(layer, Cell) or not callable(layer):
        return layer
    if hasattr(layer, "trainable_weights") or hasattr(layer, "named_parameters"):
        raise TypeError(
            f"{type(layer).__name__} is a layer of Keras or torch, whose weights and dropout jaxrnn cannot reach. Use "
            "jaxrnn's own layers, or import it with jaxrnn.from_keras or jaxrnn.from_torch."
        )
    return as_layer(_apply_callable, layer, input_rank=None)
