"""Ways of joining two directions that other libraries have. `save` knows them by name."""

from __future__ import annotations

from typing import Any


def pair(forward: Any, backward: Any) -> tuple[Any, Any]:
    """Keeps the two outputs apart."""
    return forward, backward


def backward_only(forward: Any, backward: Any) -> Any:
    """For a layer that only reads backwards, whose forward direction is an empty stack."""
    return backward
