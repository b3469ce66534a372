"""From a file's description and tensors to a tree. Nothing in the description is trusted."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from jaxrnn.storage import arrays, parts
from jaxrnn.storage.names import FUNCTIONS
from jaxrnn.storage.parts import Path, place
from jaxrnn.storage.writing import PLAIN, describe_leaf

NO_TEMPLATE: Any = object()
NUMBERS = {"float": float, "complex": complex}
LEAVES = ("function", "unsaved", *NUMBERS)


class Reader:
    """Builds the tree in an open safetensors file, beside a template or `NO_TEMPLATE`. Raises `ValueError`."""

    def __init__(self, file: Any) -> None:
        self.file = file
        self.unread = set(file.keys())  # each is read once, so a small file cannot fill memory

    def read(self, structure: Any, like: Any) -> Any:
        tree = self._value(structure, like, (), False)
        if self.unread:
            _damaged((), f"the tensor {min(self.unread)!r:.200} has no place in the structure")
        return tree

    def _value(self, node: Any, like: Any, path: Path, static: bool) -> Any:
        if len(path) > parts.MAX_DEPTH:
            raise ValueError(f"its structure is nested more than {parts.MAX_DEPTH} deep.")
        kind = None if type(node) in PLAIN else _entry(node, "type", str, path)
        if kind is None or kind in LEAVES:
            return _leaf(node, kind, like, path, static)
        if kind == "array":
            return self._array(node, like, path)
        if kind != "custom" and kind not in (*parts.SEQUENCES, *parts.MAPPINGS, *parts.BUILDERS):
            _unknown(path, kind)
        nodes = _children(node, kind, path)
        if like is not NO_TEMPLATE:
            return self._beside_template(node, kind, nodes, like, path, static)
        if kind == "custom":
            _needs_template(node, path)
        children = {key: self._value(child, NO_TEMPLATE, (*path, key), static) for key, child in nodes.items()}
        return _put_together(kind, children, path)

    def _beside_template(self, node: Any, kind: str, nodes: dict[Any, Any], like: Any, path: Path, static: bool) -> Any:
        name = _entry(node, "name", str, path) if kind == "custom" else kind
        template = parts.take_apart(like)
        if template is None or template.type != kind or (kind == "custom" and name != type(like).__name__):
            _mismatch(path, f"a {name:.80}", _shown(like))
        # A class may have gained a setting, or an optional weight, since the file was written.
        optional = {key for key, child in template.children.items() if key in template.static or child is None}
        needed = template.children.keys() - (optional - nodes.keys() if "fields" in node else set())
        if nodes.keys() != needed:
            if kind in parts.SEQUENCES:
                _mismatch(path, f"a {kind} of length {len(nodes)}", f"one of length {len(needed)}")
            key = min(nodes.keys() ^ needed, key=repr)
            _mismatch((*path, key), *(("a value", "none") if key in nodes else ("nothing", "a value")))
        children, with_arrays = {}, []
        for key, child in nodes.items():
            before = len(self.unread)
            children[key] = self._value(child, template.children[key], (*path, key), static or key in template.static)
            if len(self.unread) < before:
                with_arrays.append(key)
        if kind == "custom":
            return parts.refill(like, template.children | children, with_arrays)
        return _put_together(kind, children, path)

    def _array(self, node: dict[str, Any], like: Any, path: Path) -> Any:
        name = _entry(node, "tensor", str, path)
        if name not in self.unread:
            _damaged(path, f"the tensor {name!r:.200} is missing or is used twice")
        self.unread.remove(name)
        if (stored := self.file.get_slice(name).get_dtype()) not in arrays.NATIVE_TYPES.values():
            _unknown(path, stored)
        try:
            tensor = self.file.get_tensor(name)
            array = arrays.from_tensor(tensor, node, None)
        except (TypeError, ValueError, OverflowError) as error:
            _damaged(path, str(error))
        if like is NO_TEMPLATE or (_is_number(like) and not array.shape):
            return array
        if not parts.is_array(like) or (like.shape, str(like.dtype)) != (array.shape, str(array.dtype)):
            _mismatch(path, _shown(array), _shown(like))
        placed = getattr(like, "sharding", None) is not None and getattr(like, "committed", True)
        return arrays.from_tensor(tensor, node, like.sharding) if placed else array


def _leaf(node: Any, kind: str | None, like: Any, path: Path, static: bool) -> Any:
    if kind == "unsaved":
        if like is NO_TEMPLATE:
            _needs_template(node, path)
        name = _entry(node, "name", str, path)
        renamed = parts.is_function(like) and not isinstance(like, type) and not parts.function_name(like)
        if parts.own_name(like) != name and not renamed:
            _mismatch(path, f"your own {name:.80}", _shown(like))
        return like
    value = node
    if kind == "function":
        value = FUNCTIONS.get(name := _entry(node, "name", str, path)) or _unknown(path, name)
    elif kind is not None:
        text = _entry(node, "text", str, path)
        try:
            value = NUMBERS[kind](text)
        except ValueError:
            _damaged(path, f"{text!r:.40} is not a number")
    # A count that starts as a Python number is an array after a compiled step, and either may stand for the other.
    numbers = _is_number(value) and (_is_number(like) or (parts.is_array(like) and not like.shape))
    is_data = not static and (numbers or type(value) is type(like) is str)
    setting = like.item() if isinstance(like, np.generic) else like
    if like is not NO_TEMPLATE and not is_data and describe_leaf(setting) != node:
        _mismatch(path, _shown(value), _shown(like))
    return value


def _children(node: dict[str, Any], kind: str, path: Path) -> dict[Any, Any]:
    if kind in parts.SEQUENCES:
        return dict(enumerate(_entry(node, "items", list, path)))
    if kind not in parts.MAPPINGS:
        return _entry(node, "fields", dict, path)
    items = _entry(node, "items", list, path)
    try:
        children = {tuple(key) if isinstance(key, list) else key: child for key, child in items}
    except (TypeError, ValueError):
        _damaged(path, "its items are not pairs of a key and a value")
    if len(children) != len(items):
        _damaged(path, "a key appears twice")
    return children


def _put_together(kind: str, children: dict[Any, Any], path: Path) -> Any:
    try:
        return parts.put_together(kind, children)
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"the {kind} at {place(path)} cannot be built, so the file is damaged or from a newer release of jaxrnn "
            f"({error!s:.300})."
        ) from None


def _entry(node: Any, key: str, kind: type, path: Path) -> Any:
    if not isinstance(node, dict) or not isinstance(node.get(key), kind):
        _damaged(path, f"its {key!r} is missing or is not a {kind.__name__}")
    return node[key]


def _is_number(value: Any) -> bool:
    return type(value) in (bool, int, float, complex)


def _shown(value: Any) -> str:
    if parts.is_array(value):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) in (*PLAIN, complex):
        return f"{value!r:.80}"
    return f"the function {parts.own_name(value)}" if parts.is_function(value) else f"a {parts.own_name(value)}"


def _damaged(path: Path, reason: str) -> NoReturn:
    raise ValueError(f"it is damaged at {place(path)}: {reason}.")


def _unknown(path: Path, name: str) -> NoReturn:
    raise ValueError(
        f"{place(path)} is a {name!r:.80}, which is not on this release's list of what it loads. "
        "If a newer release wrote the file, upgrade jaxrnn."
    )


def _needs_template(node: dict[str, Any], path: Path) -> NoReturn:
    raise ValueError(
        f"{place(path)} is {_entry(node, 'name', str, path):.80}, which is not one of jaxrnn's own classes and "
        "functions, and files hold no code. Build the same tree with any weights, and pass it as like=."
    )


def _mismatch(path: Path, stored: str, given: str) -> NoReturn:
    raise ValueError(
        f"it does not match the template: at {place(path)} the file has {stored}, but like= has {given}. "
        "Build the template as the saved tree was built."
    )
