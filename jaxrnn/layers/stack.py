"""Layers applied one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxrnn import weights
from jaxrnn.cell import Cell, PyTree, call, child_extras, nested, static
from jaxrnn.checks import check_switch, shown
from jaxrnn.layers.bidirectional import Bidirectional
from jaxrnn.layers.dropout import Dropout
from jaxrnn.layers.functions import wrap_function


class Stack(Cell):
    """Feeds each layer's output to the next. The state is a tuple with one entry for each layer.

    A layer may be a plain function, such as `jax.nn.relu`, or a callable pytree. A stack that begins
    with one must state its `input_rank`.

    >>> model = jaxrnn.Stack.init(jax.random.key(0), jaxrnn.GRU, 3, (8, 8), bidirectional=True)
    >>> jaxrnn.scan(jaxrnn.Stack((model, jax.nn.relu)), jnp.ones((2, 5, 3)))[1].shape
    (2, 5, 16)
    """

    layers: tuple[Cell, ...] = nested()
    _stated_rank: PyTree = static(default=None)

    def __init__(self, layers: Iterable[Any], input_rank: PyTree = None, *, _stated_rank: PyTree = None) -> None:
        if not isinstance(layers, Iterable) or isinstance(layers, Mapping | Set):
            raise TypeError(f"Stack takes a sequence of layers, as in Stack((a, b)), but got {type(layers).__name__}.")
        object.__setattr__(self, "layers", tuple(map(wrap_function, layers)))
        object.__setattr__(self, "_stated_rank", _stated_rank if input_rank is None else input_rank)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        cell: Any,
        input_size: int,
        hidden_sizes: Sequence[int],
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
        **cell_options: Any,
    ) -> Stack:
        """One layer of class `cell` for each of `hidden_sizes`, with `Dropout(dropout)` between them.

        A cell whose output is not of its hidden size says so in an attribute `output_size`.
        """
        if not hasattr(cell, "init"):
            raise TypeError(f"Stack.init: cell must be a class of cell, such as jaxrnn.LSTM, but is {shown(cell)}.")
        if not isinstance(hidden_sizes, Sequence | np.ndarray) or not len(hidden_sizes):
            raise TypeError(f"hidden_sizes must list one size for each layer, as in (64, 64), but is {hidden_sizes!r}.")
        between, bidirectional = Dropout(dropout), check_switch("bidirectional", bidirectional)
        layers: list[Cell] = []
        for layer_key, size in zip(weights.split(key, len(hidden_sizes)), hidden_sizes, strict=True):
            keys = jax.random.split(layer_key, 2 if bidirectional else 1)
            cells = [cell.init(cell_key, input_size, size, **cell_options) for cell_key in keys]
            if layers and dropout:
                layers.append(between)
            layers.append(Bidirectional(*cells) if bidirectional else cells[0])
            input_size = getattr(cells[0], "output_size", size) * len(cells)
        return cls(layers)

    @property
    def input_rank(self) -> PyTree:
        return self.layers[0].input_rank if self._stated_rank is None and self.layers else self._stated_rank

    def initial_state(self) -> tuple[PyTree, ...]:
        return tuple(layer.initial_state() for layer in self.layers)

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        for first in self.layers[:1]:
            first.check_inputs(xs, real)

    def __call__(self, state: tuple[PyTree, ...], x: PyTree, **extras: Any) -> tuple[tuple[PyTree, ...], PyTree]:
        new_states = []
        for index, (layer, layer_state) in enumerate(zip(self.layers, state, strict=True)):
            layer_state, x = call(layer, layer_state, x, **child_extras(extras, index))
            new_states.append(layer_state)
        return tuple(new_states), x
