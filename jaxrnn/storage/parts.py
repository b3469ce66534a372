"""Taking one level of a tree apart and putting it together, for writing and for reading alike."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax

from jaxrnn.layers import functions
from jaxrnn.layers.frozen import Frozen
from jaxrnn.layers.stack import Stack
from jaxrnn.storage.arrays import ARRAYS
from jaxrnn.storage.names import CLASSES, FUNCTIONS

MAX_DEPTH = 64

SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict}
BUILDERS: dict[str, Callable[..., Any]] = CLASSES | {
    "as_cell": functions.as_cell,
    "as_layer": functions.as_layer,
    "function_layer": lambda function: functions.wrap_function(function),
}
_NAMES = {kind: name for name, kind in (SEQUENCES | MAPPINGS | CLASSES).items()}

Path = tuple[Any, ...]


class Parts(NamedTuple):
    """A container: the `type` it is stored as, and its children by position, key or field name.

    Among the `static` children, whatever is not an array is a setting, which a template must share.
    """

    type: str
    children: dict[Any, Any]
    static: Collection[Any] = ()


def take_apart(value: Any) -> Parts | None:
    """None for a leaf."""
    name = _NAMES.get(type(value))
    if name in SEQUENCES:
        return Parts(name, dict(enumerate(value)))
    if name in MAPPINGS and all(map(_is_plain_key, value)):
        return Parts(name, dict(value))
    if type(value) is Stack:
        return Parts("Stack", {"layers": value.layers, "input_rank": value._stated_rank}, ["input_rank"])
    if type(value) is Frozen:
        return Parts("Frozen", {"value": value.on_host})
    if type(value) in (functions.FunctionCell, functions.FunctionLayer):
        return _function_parts(value)
    if name in CLASSES:
        return Parts(name, _fields(value), _static_fields(value))
    if value is None or jax.tree_util.all_leaves([value]):
        return None
    children, static = _one_level(value)[0], _static_fields(value)
    return Parts("custom", children | {field: getattr(value, field) for field in static}, static)


def put_together(name: str, children: dict[Any, Any]) -> Any:
    if name in SEQUENCES:
        return SEQUENCES[name](children.values())
    return MAPPINGS[name](children) if name in MAPPINGS else BUILDERS[name](**children)


def refill(template: Any, children: dict[str, Any], changed: Collection[str]) -> Any:
    """A user's own pytree with new children. Its static fields stay the same objects, but for those `changed`."""
    names, structure = _one_level(template)
    value = structure.unflatten([children[name] for name in names])
    for field in _static_fields(template):
        if field in changed:
            object.__setattr__(value, field, children[field])
    return value


def function_name(value: Any) -> str | None:
    """The name under which `value` is on the library's list."""
    return next((name for name, function in FUNCTIONS.items() if function is value), None)


def own_name(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else type(value).__name__


def is_function(value: Any) -> bool:
    """Whether `value` is code alone. Any other callable object may hold data, which saving would lose."""
    return isinstance(value, functools.partial) or (callable(value) and hasattr(value, "__name__"))


def is_array(value: Any) -> bool:
    return isinstance(value, (*ARRAYS, jax.ShapeDtypeStruct))


def unused(name: str, taken: Collection[str]) -> str:
    """`name`, with a number after it if it is taken."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name


def place(path: Iterable[Any]) -> str:
    """Where a value is, for a message."""
    return f"{'.'.join(map(str, path)):.200}" or "the root"


def _is_plain_key(key: Any) -> bool:
    return all(type(part) in (str, int, bool, type(None)) for part in (key if type(key) is tuple else [key]))


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _static_fields(value: Any) -> list[str]:
    """By Flax's mark, or by that of JAX and Equinox."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return [f.name for f in fields if not f.metadata.get("pytree_node", True) or f.metadata.get("static")]


def _one_level(value: Any) -> tuple[dict[str, Any], Any]:
    entries, structure = jax.tree.flatten_with_path(value, is_leaf=lambda node: node is not value)
    children: dict[str, Any] = {}
    for path, child in entries:
        children[unused(jax.tree_util.keystr(path, simple=True), children)] = child
    return children, structure


def _function_parts(layer: functions.FunctionCell | functions.FunctionLayer) -> Parts:
    """The arguments of the public function that made `layer`, so that no file depends on how it is held."""
    if (function := functions.wrapped_function(layer)) is not None:
        return Parts("function_layer", {"function": function}, ["function"])
    fields = _fields(layer) | {"params": functions.show_constants(layer.params)}
    return Parts("as_cell" if isinstance(layer, functions.FunctionCell) else "as_layer", fields, fields)
