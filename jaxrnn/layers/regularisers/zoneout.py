"""Zoneout."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from jaxrnn.cell import PyTree
from jaxrnn.layers.dropout import keys_like
from jaxrnn.layers.regularisers.base import Regulariser, traced_step
from jaxrnn.plan import equations as eq


class Zoneout(Regulariser):
    """Holds each entry of the state with probability `rate`, drawn anew for each row and step.

        s' = d * s + (1 - d) * cell(s, x),  with d = 1 at that rate, or d = rate when there is no key

    From Krueger et al. (2017), "Zoneout: regularizing RNNs by randomly preserving hidden activations". `rate`
    may have the structure of the state, as in `LSTMState(h=0.05, c=0.5)`. An output that is a part of the
    state, as most cells' is, is zoned out with it.

    >>> cell = jaxrnn.Zoneout(jaxrnn.LSTM.init(jax.random.key(0), 3, 8), jaxrnn.LSTMState(h=0.05, c=0.5))
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))
    >>> bool((ys[:, -1] == state.h).all())
    True
    """

    def _rates(self) -> list[Any]:
        is_tree = isinstance(self.rate, tuple | dict | list) and jax.tree.leaves(self.rate)
        return jax.tree.leaves(self.rate) if is_tree else [self.rate]

    def __call__(self, state: PyTree, x: PyTree, *, key: jax.Array | None, **extras: Any) -> Any:
        self._check_state(state)
        try:
            rates = jax.tree.leaves(jax.tree.broadcast(self.rate, state))
        except ValueError:
            raise ValueError(
                f"Zoneout's rate must be one number or have the structure of the state, {jax.tree.structure(state)}, "
                f"but is {self.rate!r}."
            ) from None
        key, step = self._split(key, extras | {"key": key})
        traced, values = traced_step(step, state, x)
        atoms, (new_state, y) = jax.tree.leaves(traced.results), traced.results
        results = dict(zip(map(id, atoms), eq.evaluate(traced.equations, values, atoms), strict=True))
        before, after = jax.tree.leaves(state), jax.tree.leaves(new_state)
        if [*map(jnp.shape, before)] != [atom.aval.shape for atom in after]:
            return step(state, x)  # the core says what is wrong with such a cell
        keys = [None] * len(before) if key is None else keys_like(before, key)
        zoned = list(map(_zoned, before, (results[id(atom)] for atom in after), rates, keys))
        zoned_by_atom, makers = dict(zip(map(id, after), zoned, strict=True)), eq.written_by(traced.equations)

        def output(atom: eq.Atom) -> jax.Array:
            maker = makers.get(atom) if isinstance(atom, Var) else None
            is_cast = maker is not None and maker.primitive.name == "convert_element_type"
            for source in atom, *(maker.invars if maker and is_cast else ()):
                if id(source) in zoned_by_atom:
                    return zoned_by_atom[id(source)].astype(atom.aval.dtype)
            return results[id(atom)]

        return jax.tree.unflatten(jax.tree.structure(new_state), zoned), jax.tree.map(output, y)


def _zoned(old: jax.Array, new: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    if rate == 0 or not eq.is_inexact(jax.typeof(new)):
        return new
    with jax.numpy_dtype_promotion("standard"):
        if key is None:
            return float(rate) * old + (1 - float(rate)) * new
        return jnp.where(jax.random.bernoulli(key, float(rate), new.shape), old, new)
