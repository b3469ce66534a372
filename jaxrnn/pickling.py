"""Pickling and copying objects that hold JAX's functions."""

from __future__ import annotations

import pkgutil
from typing import Any

import jax


class _Name(str):
    """Stands for the function that it names."""


class KeepsFunctions:
    """Stores a function of JAX's by its public name.

    In some releases `jnp.tanh` cannot be pickled, and its deep copy is another function, so that the
    copy of a model would differ in structure from the model.
    """

    def __getstate__(self) -> dict[str, Any]:
        return {field: _public_name(value) or value for field, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for field, value in state.items():
            vars(self)[field] = pkgutil.resolve_name(value) if isinstance(value, _Name) else value


def _public_name(value: Any) -> _Name | None:
    modules = (jax.numpy, jax.nn, jax.lax) if callable(value) else ()
    names = (f"{module.__name__}:{name}" for module in modules for name, item in vars(module).items() if item is value)
    return next(map(_Name, names), None)
