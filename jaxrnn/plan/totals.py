"""Totals as products of two factors, so that a weight's gradient is one matmul over many steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxrnn.plan import equations as eq
from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Loop, Results
from jaxrnn.weights import widened


class Product(NamedTuple):
    """A total whose term is `dot_general(left, right)`, or just `right` if there is no `left`."""

    left: Atom | None
    right: Atom
    params: dict[str, Any]

    def summed(self, left: jax.Array | None, right: jax.Array) -> jax.Array:
        """The total, from factors that lead with batch and time axes and are zero at masked steps."""
        if left is None:
            return right.sum((0, 1), dtype=widened(right)).astype(right.dtype)
        contracted, shared = (
            tuple(tuple(axis + 2 for axis in axes) for axes in pair) for pair in self.params["dimension_numbers"]
        )
        numbers = tuple((0, 1, *axes) for axes in contracted), shared
        options = {name: self.params[name] for name in ("precision", "preferred_element_type")}
        return jax.lax.dot_general(left, right, numbers, **options)  # type: ignore[arg-type]


def factored(loop: Loop, splits: Callable[[JaxprEqn], bool] = bool) -> tuple[Loop, tuple[Product, ...]]:
    """`loop` with no totals, and their distinct factors after its outputs. `splits` says which dots to take apart."""
    makers = eq.written_by(loop.equations)
    products = []
    for total in loop.writes.totals:
        maker = makers.get(total) if eq.variables([total]) else None
        if maker is not None and maker.primitive.name == "dot_general" and splits(maker):
            products.append(Product(maker.invars[0], maker.invars[1], maker.params))
        else:
            products.append(Product(None, total, {}))
    factors = {id(atom): atom for product in products for atom in product[:2] if atom is not None}
    writes = Results(loop.writes.state, (*loop.writes.outputs, *factors.values()))
    return loop.replace(equations=eq.needed(loop.equations, writes.flat()), writes=writes), tuple(products)
