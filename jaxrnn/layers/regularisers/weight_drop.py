"""Dropout on the recurrent weights."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from jaxrnn.cell import PyTree, static
from jaxrnn.layers.dropout import dropped, keys_like
from jaxrnn.layers.regularisers.base import Regulariser


class WeightDrop(Regulariser):
    """Drops entries of the recurrent weights, with one mask for all rows and steps of a call.

        W  becomes  m * W / (1 - rate)

    From Merity et al. (2017), "Regularizing and optimizing LSTM language models". `fields` names the weights,
    wherever they lie in `cell`. It is active only when `scan` is given a `key`.

    >>> cell = jaxrnn.WeightDrop(jaxrnn.LSTM.init(jax.random.key(0), 3, 8), 0.5)
    >>> ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)), key=jax.random.key(1))[1]
    >>> bool(jnp.allclose(ys[0], ys[1], atol=1e-6))
    True
    """

    fields: tuple[str, ...] = static(default=("state_weight",))

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "fields", (self.fields,) if isinstance(self.fields, str) else tuple(self.fields))

    def __call__(self, state: PyTree, x: PyTree, *, batch_key: jax.Array | None, **extras: Any) -> Any:
        key, step = self._split(batch_key, extras | {"batch_key": batch_key})
        named, structure = jax.tree.flatten_with_path(self.cell)
        names = [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in named]
        if not self.fields or not set(self.fields) <= set(names):
            raise ValueError(
                f"WeightDrop's fields must name weights of {type(self.cell).__name__}, which has "
                f"{tuple(dict.fromkeys(names))}, but are {self.fields}. Write WeightDrop(cell, rate, fields=...)."
            )
        leaves = [leaf for _, leaf in named]
        chosen = [index for index, name in enumerate(names) if name in self.fields]
        if any(names[index] == "state_weight" and jnp.ndim(leaves[index]) < 2 for index in chosen):
            raise ValueError(
                f"WeightDrop would scale the state_weight vector of {type(self.cell).__name__} by 1 / (1 - rate) "
                'at every step, and the state would explode. Use fields="input_weight", or Zoneout.'
            )
        if key is not None and self.rate != 0:
            for index, leaf_key in zip(chosen, keys_like(chosen, key), strict=True):
                leaves[index] = dropped(leaves[index], leaf_key, self.rate)
        return step(state, x, jax.tree.unflatten(structure, leaves))
