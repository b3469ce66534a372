"""The primitives that only move elements about. Kernels learn what one does by applying it to indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn


def moved(equation: JaxprEqn, arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """The results of `equation`, which is one of `MOVES`, on NumPy arrays."""
    results = MOVES[equation.primitive.name](equation.params, *arrays)
    return [np.asarray(result) for result in (results if isinstance(results, list) else [results])]


def _broadcast(params: dict[str, Any], x: np.ndarray) -> np.ndarray:
    new_axes = tuple(axis for axis in range(len(params["shape"])) if axis not in params["broadcast_dimensions"])
    in_order = x.transpose(np.argsort(params["broadcast_dimensions"]))
    return np.broadcast_to(np.expand_dims(in_order, new_axes), params["shape"])


def _slice(params: dict[str, Any], x: np.ndarray) -> np.ndarray:
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))]


def _pad(params: dict[str, Any], x: np.ndarray, filler: np.ndarray) -> np.ndarray:
    for axis, (low, high, gap) in enumerate(params["padding_config"]):
        count = x.shape[axis]
        source, between = np.divmod(np.arange(-low, count + (count - 1) * gap + high), gap + 1)
        source = np.where((source >= 0) & (source < count) & (between == 0), source, count)
        x = np.insert(x, count, filler, axis).take(source, axis)
    return x


UNMOVED = ("copy", "stop_gradient", "pvary", "name", "squeeze")  # every element keeps its place in flat order
MOVES: dict[str, Callable[..., Any]] = {
    "reshape": lambda p, x: x.transpose(p["dimensions"] or range(x.ndim)),
    "transpose": lambda p, x: x.transpose(p["permutation"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "pad": _pad,
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "concatenate": lambda p, *xs: np.concatenate(xs, p["dimension"]),
    "stack": lambda p, *xs: np.stack(xs, p["axis"]),
}
