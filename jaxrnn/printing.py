"""A layer as a short tree of shapes, settings and parameter counts."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import jax

from jaxrnn.cell import Cell
from jaxrnn.layers import functions
from jaxrnn.layers.frozen import Frozen

MAX_ARRAYS = 4  # a field with more is summed up
MAX_SETTING_WIDTH = 40


def render(layer: Cell) -> str:
    """One line for each layer, indented under its container. This is every layer's `repr`.

    >>> jaxrnn.Stack((jaxrnn.Linear(jnp.ones((3, 2))), jax.nn.relu))
    Stack: 6 parameters
      [0] Linear(weight=f32[3,2]): 6 parameters
      [1] relu
    """
    return "\n".join(_lines(layer))


def _lines(layer: Cell, unit: str = "parameter") -> list[str]:
    if isinstance(layer, Frozen):
        return _labelled("Frozen", _lines(layer.on_host, "frozen value")) if _is_layer(layer) else [_brief(layer)]
    shown, below = [], []
    for field in dataclasses.fields(layer):
        value = getattr(layer, field.name, None)
        if not field.repr or value is None or _is_default(field, value):
            continue
        name = field.name.lstrip("_")
        if _is_layer(value):
            below += _labelled(f"{name}:", _lines(value, unit))
        elif isinstance(value, tuple | list) and value and all(map(_is_layer, value)):
            below += _numbered("" if name == "layers" else name, [_lines(item, unit) for item in value])
        else:
            shown.append(f"{name}={_brief(value)}")
    head = type(layer).__name__ + (f"({', '.join(shown)})" if shown else "")
    if (function := functions.wrapped_function(layer)) is not None:
        head = functions.name_of(function)
    count = _count(layer)
    return [f"{head}: {count:,} {unit}{'s' * (count > 1)}" if count else head, *(f"  {line}" for line in below)]


def _numbered(name: str, layers: list[list[str]]) -> Iterator[str]:
    """A run of layers that look alike is shown once."""
    first = 0
    for lines, run in itertools.groupby(layers):
        last = first + len(list(run)) - 1
        yield from _labelled(f"{name}[{first}]" if first == last else f"{name}[{first}-{last}] each", lines)
        first = last + 1


def _labelled(label: str, lines: list[str]) -> list[str]:
    return [f"{label} {lines[0]}", *lines[1:]]


def _is_default(field: dataclasses.Field[Any], value: Any) -> bool:
    return value is field.default or (type(value) in (int, float, str) and value == field.default)


def _is_layer(value: Any) -> bool:
    return _is_layer(value.on_host) if isinstance(value, Frozen) else isinstance(value, Cell)


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and isinstance(getattr(value, "shape", None), tuple)


def _count(tree: Any) -> int:
    sizes = (math.prod(leaf.shape) if _is_array(leaf) else type(leaf) is float for leaf in jax.tree.leaves(tree))
    return sum(size for size in sizes if isinstance(size, int))  # a symbolic size has no count


def _brief(value: Any) -> str:
    if isinstance(value, Frozen):
        return f"Frozen({_brief(value.on_host)})"
    if jax.tree_util.all_leaves([value]) and _is_array(value):
        dtype = re.sub(r"^(bf|f|u|i|c)[a-z]+(?=\d)", r"\1", str(value.dtype))
        return f"{dtype}[{','.join(map(str, value.shape))}]"
    arrays = [leaf for leaf in jax.tree.leaves(value) if _is_array(leaf)]
    if arrays or isinstance(value, Cell):
        listed = ", ".join(map(_brief, arrays)) if len(arrays) <= MAX_ARRAYS else f"{len(arrays)} arrays"
        return f"{type(value).__name__}({listed})"
    text = " ".join(str(getattr(value, "__name__", None) or repr(value)).split())
    return text if len(text) <= MAX_SETTING_WIDTH else f"{text[: MAX_SETTING_WIDTH - 3]}..."
