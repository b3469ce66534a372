"""From a tree to a description in JSON's types and a table of tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jaxrnn.storage import arrays, parts
from jaxrnn.storage.parts import Path

PLAIN = type(None), bool, int, float, str


class Writer:
    """Describes a tree, and gathers its arrays in `tensors` under their dotted paths."""

    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}

    def describe(self, value: Any, path: Path = (), static: bool = False) -> Any:
        if len(path) > parts.MAX_DEPTH:
            raise ValueError(f"Cannot save a tree that is nested more than {parts.MAX_DEPTH} deep, or holds itself.")
        if isinstance(value, arrays.ARRAYS):
            return self._array(value, path)
        if container := parts.take_apart(value):
            return self._container(value, container, path, static)
        if not (static or type(value) in (*PLAIN, complex) or parts.is_function(value)):
            raise TypeError(
                f"Cannot save {parts.place(path)}: a {type(value).__name__} is not an array, a number, a string, a "
                "function or a pytree of them. Convert it, or register its class with jax.tree_util."
            )
        return describe_leaf(value)

    def _array(self, value: Any, path: Path) -> dict[str, Any]:
        try:
            tensor, note = arrays.to_tensor(value)
        except TypeError as error:
            raise TypeError(f"Cannot save {parts.place(path)}: {error}") from None
        name = ".".join(map(str, path)).encode(errors="backslashreplace").decode()
        name = parts.unused("value" if name in ("", "__metadata__") else name, self.tensors)
        self.tensors[name] = tensor
        return {"type": "array", "tensor": name} | note

    def _container(self, value: Any, container: parts.Parts, path: Path, static: bool) -> dict[str, Any]:
        nodes = {
            key: self.describe(child, (*path, key), static or key in container.static)
            for key, child in container.children.items()
        }
        node = {"type": container.type}
        if container.type in parts.SEQUENCES:
            return node | {"items": list(nodes.values())}
        if container.type in parts.MAPPINGS:
            return node | {"items": list(nodes.items())}
        return node | ({"name": type(value).__name__} if container.type == "custom" else {}) | {"fields": nodes}


def describe_leaf(value: Any) -> Any:
    """The node of a leaf that is not an array."""
    if type(value) is complex or (type(value) is float and not math.isfinite(value)):
        return {"type": type(value).__name__, "text": repr(value)}
    if type(value) in PLAIN:
        return value
    if name := parts.function_name(value):
        return {"type": "function", "name": name}
    return {"type": "unsaved", "name": parts.own_name(value)}
