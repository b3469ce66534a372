"""To a state dict of torch's."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

import jaxrnn
from jaxrnn.interop import common
from jaxrnn.interop.torch import NONLINEARITIES, check_prefix


def to_torch(layer: jaxrnn.Cell, prefix: str = "", *, cell: bool = False) -> dict[str, Any]:
    """A state dict for the torch RNN, GRU or LSTM of the same sizes, or for their `cell` classes.

    Dropout is left out, and a ReLU `Elman` needs a module with `nonlinearity="relu"`: a state dict holds neither.
    """
    check_prefix("to_torch", prefix)
    levels = _levels(layer)
    _check_uniform(levels)
    cells = list(itertools.chain(*levels))
    if cell and (len(cells) > 1 or type(cells[0]) is jaxrnn.ProjectedLSTM):
        raise ValueError("to_torch: cell=True is for one cell without a projection. Leave it out for a whole module.")
    biased = any(part.bias is not None or getattr(part, "candidate_bias", None) is not None for part in cells)
    return {
        prefix + name + ("" if cell else f"_l{depth}{direction}"): common.to_tensor(array)
        for depth, level in enumerate(levels)
        for direction, part in zip(("", "_reverse"), level, strict=False)
        for name, array in _arrays(part, biased).items()
    }


def _levels(layer: Any) -> list[list[Any]]:
    """The cells of each layer of a torch module: one, or one for each direction."""
    if type(layer) in (jaxrnn.RecurrentDropout, jaxrnn.WeightDrop):  # which do nothing without a key
        return _levels(layer.cell)
    if type(layer) is jaxrnn.Frozen:
        return _levels(layer.value)
    if type(layer) is jaxrnn.Dropout:
        return []
    if type(layer) is jaxrnn.Stack:
        return [level for inner in layer.layers for level in _levels(inner)]
    if type(layer) is jaxrnn.Bidirectional:
        if layer.merge != "concat":
            raise common.refuse("to_torch", "merge", layer.merge, "torch concatenates the two directions.")
        directions = _levels(layer.forward), _levels(layer.backward)
        if any([len(level) for level in levels] != [1] for levels in directions):
            raise ValueError("to_torch: each direction of a Bidirectional must be one cell. Export each alone.")
        return [directions[0][0] + directions[1][0]]
    if type(layer) not in (jaxrnn.Elman, jaxrnn.GRU, jaxrnn.LSTM, jaxrnn.ProjectedLSTM):
        raise TypeError(
            f"to_torch: torch's recurrent modules have no {type(layer).__name__}. Pass an Elman, GRU, LSTM or "
            "ProjectedLSTM, or a Stack or Bidirectional of them, without the layers around them."
        )
    if type(layer) is jaxrnn.GRU and not layer.reset_after:
        raise common.refuse("to_torch", "reset_after", False, "torch's GRU resets after the matmul.")
    if type(layer) is jaxrnn.Elman and layer.activation not in NONLINEARITIES.values():
        raise common.refuse("to_torch", "activation", layer.activation, "torch has jnp.tanh and jax.nn.relu.")
    return [[layer]]


def _check_uniform(levels: list[list[Any]]) -> None:
    if not levels:
        raise ValueError("to_torch: the layer holds no recurrent cell.")
    forms = [
        (type(cell).__name__, cell.state_weight.shape, getattr(cell, "activation", None), len(level))
        for level in levels
        for cell in level
    ]
    for what, values in zip(
        ("kind", "size", "activation", "number of directions"), zip(*forms, strict=True), strict=True
    ):
        if len(set(values)) > 1:
            raise ValueError(f"to_torch: a torch module's layers have one {what}, but these differ. Export each alone.")


def _arrays(cell: Any, biased: bool) -> dict[str, np.ndarray]:
    def host(name: str) -> Any:
        value = getattr(cell, name, None)
        return None if value is None else np.asarray(value.value if isinstance(value, jaxrnn.Frozen) else value)

    arrays = {"weight_ih": host("input_weight").T, "weight_hh": host("state_weight").T}
    if biased:
        arrays["bias_ih"], arrays["bias_hh"] = np.zeros((2, len(arrays["weight_hh"])), arrays["weight_hh"].dtype)
        for name, field in ("bias_ih", "bias"), ("bias_hh", "candidate_bias"):
            if (bias := host(field)) is not None:
                arrays[name][-len(bias) :] = bias
    if (projection := host("projection_weight")) is not None:
        arrays["weight_hr"] = projection.T
    return arrays
