"""What the regularisers share: a cell with a rate, their keys, and a step as equations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrnn.cell import Cell, PyTree, call, child_extras, nested, static
from jaxrnn.layers.dropout import check_rate
from jaxrnn.layers.wrappers import Wrapper
from jaxrnn.plan import equations as eq


class Regulariser(Wrapper):
    """A wrapper that draws at some `rate`."""

    cell: Cell = nested()
    rate: Any = static()

    def __post_init__(self) -> None:
        for rate in self._rates():
            check_rate(type(self).__name__, rate)

    def _rates(self) -> list[Any]:
        return [self.rate]

    @property
    def inner(self) -> Cell:
        return self.cell

    def _split(self, key: jax.Array | None, extras: dict[str, Any]) -> tuple[jax.Array | None, Callable[..., Any]]:
        """The wrapper's own key, and the cell's step with draws that are independent of it."""
        inner_extras = child_extras(extras, 1)
        own_key = None if key is None else jax.random.fold_in(key, 0)
        return own_key, lambda state, x, cell=self.cell: call(cell, state, x, **inner_extras)

    def _check_state(self, state: PyTree) -> None:
        if not any(map(eq.is_inexact, map(jax.typeof, jax.tree.leaves(state)))):
            raise ValueError(
                f"{type(self).__name__} acts on a floating-point state, but {type(self.cell).__name__} has none. "
                "Wrap a recurrent cell, or use Dropout."
            )


def traced_step(step: Callable[..., Any], state: PyTree, x: PyTree) -> tuple[eq.Traced, dict[Var, Any]]:
    """`step` as equations, and the values that they start from."""
    traced = eq.trace(step, state, x)
    arguments = zip(jax.tree.leaves(traced.arguments), map(jnp.asarray, jax.tree.leaves((state, x))), strict=True)
    return traced, traced.constants | dict(arguments)
