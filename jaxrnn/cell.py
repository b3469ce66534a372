"""The protocol that every layer follows: two pure methods, for one example and one step."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import struct

from jaxrnn import signatures
from jaxrnn.checks import shown
from jaxrnn.pickling import KeepsFunctions

PyTree = Any
KEYS = ("key", "sequence_key", "batch_key")
EXTRAS = (*KEYS, "context")


def static(**field_options: Any) -> Any:
    """Marks a field that is not a trainable array: a size, a rate, a function.

    Takes the options of `dataclasses.field`, such as `default`.
    """
    return struct.field(pytree_node=False, **field_options)


def nested() -> Any:
    """Marks a field that holds a layer, for `check_layer`. One called `layers` holds a tuple of them."""
    return struct.field(metadata={"nested": True})


class Cell(struct.PyTreeNode, KeepsFunctions):
    """A layer, written for one example and one step. Its leaves are its trainable arrays.

    `__call__(state, x)` returns `(new_state, output)`. It may also declare the keyword
    arguments `key` (new at each step), `sequence_key` (one for a row), `batch_key` (one for all rows)
    and `context`, and is given those that it declares.
    `input_rank` is the rank of one step's input, or a pytree of ranks.

    >>> class Sum(jaxrnn.Cell):
    ...     def initial_state(self):
    ...         return jnp.zeros(1)
    ...     def __call__(self, state, x):
    ...         return state + x, state + x
    >>> jaxrnn.scan(Sum(), jnp.array([[1.0], [2.0], [3.0]]))[1].ravel().tolist()
    [1.0, 3.0, 6.0]
    """

    if TYPE_CHECKING:

        @property
        def input_rank(self) -> PyTree: ...

        @property
        def __call__(self) -> Callable[..., tuple[PyTree, PyTree]]: ...

    else:
        input_rank = 1  # not annotated, or it would become the first field of every cell

        def __call__(self, state: PyTree, x: PyTree) -> tuple[PyTree, PyTree]:
            raise TypeError(f"{type(self).__name__} must define __call__(self, state, x) -> (new_state, output).")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**{"repr": False} | options)  # a dataclass's own would print every weight
        own = vars(cls)
        if inspect.isfunction(step := own.get("__call__")):
            signatures.check_state_comes_first(f"{cls.__name__}.__call__", step)
            cls.__call__ = signatures.with_hint(step, _how_to_run)  # type: ignore[method-assign]
        if inspect.isfunction(constructor := own.get("__init__")):
            cls.__init__ = signatures.with_hint(constructor, _how_to_make)  # type: ignore[method-assign]
        if isinstance(init := own.get("init"), classmethod):
            cls.init = classmethod(signatures.with_hint(init.__func__, _how_to_make))  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        from jaxrnn.printing import render  # which imports this module

        return render(self)

    def initial_state(self) -> PyTree:
        """The state of one example before its first step; `()` for a layer without one."""
        return ()

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        """Raises if concrete inputs hold a value that this layer cannot take.

        `xs` is the whole batch, and `real()` marks the steps of it that count.
        """


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("jaxrnn.")


def _how_to_run(cls: type) -> str:
    return (
        f"{cls.__name__}.__call__(state, x) -> (new_state, output) is one step of one example. "
        "To run a layer over sequences, use state, ys = jaxrnn.scan(layer, xs)."
    )


def _how_to_make(cls: Any) -> str:
    name = cls.__name__
    fields = ", ".join(field.name for field in dataclasses.fields(cls) if not field.name.startswith("_"))
    drawing = f", and {name}.init({signatures.required(cls.init)}) draws weights" if hasattr(cls, "init") else ""
    return f"{name}(...) takes the annotated fields of the class ({fields}){drawing}."


def call(layer: Cell, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
    """One step of `layer` for one example, giving it those of `extras` that it declares.

    A wrapper of your own declares `**extras` and hands them to its inner layers through this.
    """
    kind = type(layer)
    try:
        return call_declared(layer, kind.__name__, (state, x), extras)
    except (TypeError, ValueError) as error:
        if getattr(kind, "initial_state", None) is Cell.initial_state and not _is_built_in(kind):
            error.add_note(
                f"{kind.__name__} has no initial_state(self), so its state is (). If it needs one, add that."
            )
        raise


def call_declared(function: Callable[..., Any], name: str, args: tuple[Any, ...], extras: dict[str, Any]) -> Any:
    """`function(*args)` with the extras that it declares. One that it needs and lacks is an error."""
    if unknown := sorted(extras.keys() - set(EXTRAS)):
        raise TypeError(f"{name} was given the extra {unknown[0]!r}; the extras are {', '.join(EXTRAS)}.")
    declared = declared_extras(function, len(args))
    for extra, required in declared.items():
        if required and extra not in extras:
            raise TypeError(
                f"{name} needs the extra {extra!r}, which it was not given. Pass it to scan or step; in a wrapper, "
                "declare **extras in __call__ and use jaxrnn.call(layer, state, x, **extras)."
            )
    return function(*args, **{extra: extras[extra] for extra in declared if extra in extras})


def declared_extras(function: Callable[..., Any], count: int = 2) -> dict[str, bool]:
    """The extras that `function` takes after `count` arguments, each with whether it cannot do without."""
    if isinstance(function, Cell):
        return _declared_by_method(type(function).__call__, count + 1, is_method=True)
    return _declared_by(function, count, is_method=False)


def _declared_by(function: Any, count: int, is_method: bool) -> dict[str, bool]:
    any_positional, any_keyword = signatures.takes_any(function)
    # A function of (*args, **kwargs), such as a Flax module's `apply`, hands them to code that knows no extras.
    takes_all = any_keyword and (is_method or not any_positional)
    return (dict.fromkeys(EXTRAS, False) if takes_all else {}) | signatures.keywords(function, count, EXTRAS)


_declared_by_method = functools.lru_cache(maxsize=256)(_declared_by)


def child_extras(extras: dict[str, Any], index: int) -> dict[str, Any]:
    """The extras of a container's `index`th layer, whose random draws are its own."""
    keys = {name: extras[name] for name in KEYS if extras.get(name) is not None}
    return extras | {name: jax.random.fold_in(key, index) for name, key in keys.items()}


def check_layer(layer: Any, name: str) -> None:
    """Raises unless `layer` is a cell whose nested layers are cells too, and whose leaves could all be trained."""
    if not isinstance(layer, Cell):
        raise TypeError(
            f"{name} must be a jaxrnn.Cell, but is {shown(layer)}. Draw a layer with Layer.init(key, ...), join "
            "several with jaxrnn.Stack, wrap a function with jaxrnn.as_cell or as_layer, or use an importer."
        )
    for field in dataclasses.fields(layer):
        if not field.metadata.get("pytree_node", True):
            continue
        value, place = getattr(layer, field.name), f"{name}.{field.name}"
        if not field.metadata.get("nested"):
            for path, leaf in jax.tree.leaves_with_path(value, is_leaf=lambda node: isinstance(node, Cell)):
                _check_leaf(leaf, place + jax.tree_util.keystr(path), type(layer))
        elif field.name == "layers":
            for index, part in enumerate(value):
                check_layer(part, f"{place}[{index}]")
        else:
            check_layer(value, place)


def _check_leaf(leaf: Any, name: str, owner: type) -> None:
    if isinstance(leaf, Cell):
        check_layer(leaf, name)
        return
    python_integer = isinstance(leaf, int) or (getattr(leaf, "weak_type", False) and leaf.dtype.kind == "i")
    if python_integer or not isinstance(leaf, float | jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct):
        fix = "Sizes, flags and functions are not trainable: declare the field with `= jaxrnn.static()`."
        fix = _how_to_make(owner) if _is_built_in(owner) else fix
        kind = "int" if python_integer else type(leaf).__name__
        raise TypeError(f"{name} should be a JAX or NumPy array, but is of type {kind}. {fix}")


def has_state(layer: Cell) -> bool:
    """Whether `layer` carries anything from step to step."""
    return bool(jax.tree.leaves(jax.eval_shape(layer.initial_state)))
