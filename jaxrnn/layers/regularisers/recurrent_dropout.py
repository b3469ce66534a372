"""Dropout on the state."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend.core import Var

from jaxrnn.cell import PyTree
from jaxrnn.layers.dropout import dropped, keys_like
from jaxrnn.layers.regularisers.base import Regulariser, traced_step
from jaxrnn.plan import equations as eq

MATMULS = {"dot_general", "conv_general_dilated"}
GATING_OR_JOINING = {"mul", "concatenate"}


class RecurrentDropout(Regulariser):
    """Drops the state where the cell's weights read it, with one mask for all steps of a row.

        h W  becomes  (m * h / (1 - rate)) W

    From Gal and Ghahramani (2016), "A theoretically grounded application of dropout in recurrent neural
    networks". What the cell carries past its weights, such as an LSTM's c or a GRU's z * h, is left whole:
    scaling that at every step would make it explode. It is active only when `scan` is given a `key`.

    >>> cell = jaxrnn.RecurrentDropout(jaxrnn.GRU.init(jax.random.key(0), 3, 8), 0.25)
    >>> jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))[1].shape
    (2, 5, 8)
    """

    def __call__(self, state: PyTree, x: PyTree, *, sequence_key: jax.Array | None, **extras: Any) -> Any:
        self._check_state(state)
        key, step = self._split(sequence_key, extras | {"sequence_key": sequence_key})
        if key is None or self.rate == 0:
            return step(state, x)
        traced, values = traced_step(step, state, x)
        old = jax.tree.leaves(traced.arguments[0])
        pairs = zip(old, keys_like(old, key), strict=True)
        copies = {var: dropped(values[var], key, self.rate) for var, key in pairs if eq.is_inexact(var)}
        was_read = _evaluate_with_copies(traced, values, copies)
        new_state, y = traced.results
        if not was_read and copies.keys().isdisjoint(eq.variables(jax.tree.leaves(y))):
            raise ValueError(
                f"RecurrentDropout drops the state where a matmul reads it, but none in {type(self.cell).__name__} "
                "does. Use Zoneout, or Dropout(rate, variational=True) before or after the cell."
            )
        return _read(values, new_state), _read(values | copies, y)


def _evaluate_with_copies(traced: eq.Traced, values: dict[Var, Any], copies: dict[Var, Any]) -> bool:
    """Fills in `values`, giving matmuls the `copies` of the state, and says whether any took one.

    What is computed from the state alone has a copy too, as has its product or concatenation with anything.
    Any other mixing with news, which is what comes from the input or a matmul, is the state's update and has none.
    """
    news, was_read = set(jax.tree.leaves(traced.arguments[1])), False
    for equation in traced.equations:
        name, operands, outputs = equation.primitive.name, eq.variables(equation.invars), equation.outvars
        copied = {var: copies[var] for var in operands if var in copies}
        if name in MATMULS:
            was_read |= bool(copied)
            values.update(zip(outputs, eq.evaluate([equation], values | copied, outputs), strict=True))
        else:
            is_update = name not in GATING_OR_JOINING and not news.isdisjoint(operands.keys() - copied.keys())
            if copied and not is_update and not equation.effects:
                copies.update(zip(outputs, eq.evaluate([equation], values | copied, outputs), strict=True))
            values.update(zip(outputs, eq.evaluate([equation], values, outputs), strict=True))
        if name in MATMULS or not news.isdisjoint(operands):
            news.update(outputs)
    return was_read


def _read(values: dict[Var, Any], atoms: PyTree) -> PyTree:
    return jax.tree.map(lambda atom: eq.evaluate((), values, [atom])[0], atoms)
