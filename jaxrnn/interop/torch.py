"""From torch, whose matrices are (gates * H, in), with the gates in jaxrnn's order and two biases."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.checks import shown
from jaxrnn.interop import common

MODULES = ("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell")
NONLINEARITIES: dict[str, Any] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


class Sizes(NamedTuple):
    """What the first cell's weights tell, which all the others must fit."""

    kind: str
    input: int
    hidden: int
    output: int
    projected: bool
    biased: bool


def from_torch(source: Any, prefix: str = "", *, nonlinearity: str | None = None) -> jaxrnn.Cell:
    """The layer that a torch RNN, GRU or LSTM, or one of their cells, computes.

    One layer gives a cell or a `Bidirectional`, and several give a `Stack` of them.

    Args:
        source: a module, or a state dict of tensors or NumPy arrays, for which torch is not needed.
        prefix: where the layer is in `source`, such as "encoder.rnn.". Every weight under it must be used.
        nonlinearity: "tanh" or "relu". The state dict of a plain RNN needs it, since it does not tell.

    >>> weights = {"rnn.weight_ih_l0": np.ones((12, 3)), "rnn.weight_hh_l0": np.ones((12, 4))}
    >>> jaxrnn.from_torch(weights, "rnn.")
    GRU(input_weight=f32[3,12], state_weight=f32[4,12]): 84 parameters
    """
    check_prefix("from_torch", prefix)
    if nonlinearity is not None and nonlinearity not in NONLINEARITIES:
        raise ValueError(f"from_torch: nonlinearity must be 'tanh' or 'relu', but is {nonlinearity!r}.")
    if isinstance(source, Mapping):
        return _from_state_dict(source, prefix, nonlinearity, 0.0)
    module = _find_module(source, prefix)
    own = getattr(module, "nonlinearity", None)
    if nonlinearity is not None and own is not None and nonlinearity != own:
        raise ValueError(f"from_torch: nonlinearity={nonlinearity!r} contradicts the module's, {own!r}. Leave it out.")
    if own is not None and own not in NONLINEARITIES:
        raise common.refuse("from_torch", "nonlinearity", own, common.WRITE_A_CELL)
    return _from_state_dict(module.state_dict(), "", nonlinearity or own, getattr(module, "dropout", 0.0))


def check_prefix(owner: str, prefix: Any) -> None:
    if not isinstance(prefix, str):
        raise TypeError(
            f"{owner}: prefix must be the start of the weights' names, such as 'rnn.', but is {shown(prefix)}."
        )


def _find_module(source: Any, prefix: str) -> Any:
    if isinstance(source, type) or not hasattr(source, "named_modules"):
        raise TypeError(
            f"from_torch takes a torch module or a state dict, but got {common.kind_of(source)}. "
            "Read a file with safetensors.numpy.load_file, or torch.load(path, weights_only=True)."
        )
    recurrent = {
        name: module
        for name, module in source.named_modules(remove_duplicate=False)
        if common.library_class(module, "forward", "torch.nn.modules.rnn") in MODULES
    }
    if (name := prefix.removesuffix(".")) not in recurrent:
        raise ValueError(
            f"from_torch: at prefix={prefix!r}, {type(source).__name__} has none of torch's {', '.join(MODULES)} with "
            f"its own forward method intact. {_prefixes([f'{name}.' for name in recurrent])}"
        )
    return recurrent[name]


def _prefixes(found: list[str]) -> str:
    return f"The prefixes that do: {', '.join(map(repr, found))}." if found else "No other prefix has one either."


def _from_state_dict(source: Mapping[str, Any], prefix: str, nonlinearity: str | None, dropout: float) -> jaxrnn.Cell:
    names = [name for name in source if isinstance(name, str)]
    weights = common.Weights("from_torch", {name: source[name] for name in names if name.startswith(prefix)})
    if any(f"{prefix}weight_{part}" in weights for part in ("ih", "hh")):
        suffixes = [[""]]
    else:
        directions = ("", "_reverse") if f"{prefix}weight_ih_l0_reverse" in weights else ("",)
        depths = itertools.takewhile(lambda depth: f"{prefix}weight_ih_l{depth}" in weights, itertools.count())
        suffixes = [[f"_l{depth}{direction}" for direction in directions] for depth in depths]
    if not suffixes:
        found = [match[1] for name in names if (match := re.fullmatch(r"(.*)weight_ih(_l0)?", name))]
        inner = [name for name in names if isinstance(source[name], Mapping)]
        fix = f"From a checkpoint, pass the model's entry: one of {inner}." if inner and not found else _prefixes(found)
        raise ValueError(f"from_torch: the state dict has no '{prefix}weight_ih_l0' or '{prefix}weight_ih'. {fix}")
    if derived := [name for name in weights.left if re.search(r"weight_\w+_(g|v|orig|raw)$|parametrizations\.", name)]:
        raise ValueError(
            f"from_torch: {derived[0]!r} is from weight norm, pruning or weight drop, which cannot be represented. "
            "Remove the reparametrisation in torch first."
        )
    sizes = _sizes(weights, prefix, suffixes[0][0])
    if sizes.kind == "Elman" and nonlinearity is None:
        raise ValueError(
            "from_torch: these are a plain RNN's weights, and a state dict does not tell tanh from ReLU. "
            "State it: nonlinearity='tanh' or nonlinearity='relu'."
        )
    if sizes.kind != "Elman" and nonlinearity is not None:
        raise ValueError(f"from_torch: nonlinearity is only for a plain RNN, but these weights are a {sizes.kind}'s.")
    layers: list[jaxrnn.Cell] = []
    for level in suffixes:
        cells = [_cell(weights, prefix, suffix, sizes, NONLINEARITIES[nonlinearity or "tanh"]) for suffix in level]
        if layers and dropout:
            layers.append(jaxrnn.Dropout(dropout))
        layers.append(jaxrnn.Bidirectional(cells[0], cells[1]) if len(cells) == 2 else cells[0])
        sizes = sizes._replace(input=sizes.output * len(cells))
    weights.finish("If they belong to other layers, give the recurrent layer's prefix, or leave them out of the dict.")
    return jaxrnn.Stack(layers) if len(layers) > 1 else layers[0]


def _sizes(weights: common.Weights, prefix: str, suffix: str) -> Sizes:
    def shape(name: str) -> tuple[int, ...]:
        return weights.shape(prefix + name + suffix, 2)

    (width, output), projected = shape("weight_hh"), f"{prefix}weight_hr{suffix}" in weights
    hidden = shape("weight_hr")[1] if projected else output
    kind = {len(gates) * hidden: kind for kind, gates in common.GATES.items()}.get(width)
    if kind is None or (projected and kind != "LSTM"):
        raise ValueError(
            f"from_torch: '{prefix}weight_hh{suffix}' has shape {(width, output)}, which is not (H, H), (3H, H) or "
            "(4H, H), nor (4H, P) beside a weight_hr of shape (P, H)."
        )
    biased = any(f"{prefix}bias_{side}{suffix}" in weights for side in ("ih", "hh"))
    return Sizes(kind, shape("weight_ih")[1], hidden, output, projected, biased)


def _cell(weights: common.Weights, prefix: str, suffix: str, sizes: Sizes, activation: Any) -> jaxrnn.Cell:
    def take(name: str, *shape: int) -> np.ndarray:
        return weights.take(prefix + name + suffix, *shape).T

    width = len(common.GATES[sizes.kind]) * sizes.hidden
    matrices = take("weight_ih", width, sizes.input), take("weight_hh", width, sizes.output)
    biases = (take("bias_ih", width), take("bias_hh", width)) if sizes.biased else (None, None)
    cell = common.build(sizes.kind, *matrices, *biases, activation=activation)
    if not sizes.projected:
        return cell
    projection = jnp.asarray(take("weight_hr", sizes.output, sizes.hidden))
    return jaxrnn.ProjectedLSTM(cell.input_weight, cell.state_weight, cell.bias, projection)
