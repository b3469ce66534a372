"""From ONNX, whose matrices are (directions, gates * H, in), with gates in the orders i, o, f, g and z, r, n."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.interop import common
from jaxrnn.interop.onnx_graph import STANDARD_DOMAINS, Model, Scope

OPERATORS = {"RNN": ("Elman", "h"), "GRU": ("GRU", "zrn"), "LSTM": ("LSTM", "iofg")}
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
RUN_TIME_INPUTS = ("sequence_lens", "initial_h", "initial_c")
DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "sigmoid": jax.nn.sigmoid,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "tanh": jnp.tanh,
}
# None of the activations above has an alpha or a beta, and the layout is that of the data, not of the weights.
WITHOUT_EFFECT = ("activation_alpha", "activation_beta", "layout", "output_sequence")


def from_onnx(path: str | os.PathLike[str], *, ignore: Collection[str] = ()) -> dict[str, jaxrnn.Cell]:
    """A layer for each RNN, GRU and LSTM node of an ONNX file, in the file's order. Needs the `onnx` package.

    The keys are the nodes' names, or the first output of a node without one. Weights in external files are
    read from the model's folder, and from nowhere else.

    Args:
        ignore: of "initial_h", "initial_c" and "sequence_lens", those that you will pass to `scan` yourself.
            A layer cannot hold them, so a file that fixes them to anything but zeros is otherwise refused.
    """
    if isinstance(ignore, str) or not set(ignore) <= set(RUN_TIME_INPUTS):
        raise ValueError(f"from_onnx: ignore must list some of {RUN_TIME_INPUTS}, but is {ignore!r}.")
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"from_onnx takes the path of a file, but got a {type(path).__name__}. Use onnx.save first.")
    try:
        return _layers(Model(path), ignore)
    except ValueError as error:
        raise ValueError(f"Cannot import {path}: {error}") from None


def _layers(model: Model, ignore: Collection[str]) -> dict[str, jaxrnn.Cell]:
    for function in model.proto.functions:
        if any(node.op_type in OPERATORS for node in function.node):
            raise ValueError(
                f"the function {function.name!r} holds a recurrent node. "
                "Expand it first, with onnx.inliner.inline_local_functions."
            )
    layers: dict[str, jaxrnn.Cell] = {}
    for node, scope in model.nodes():
        name = node.name or next(filter(None, node.output), node.op_type)
        if node.op_type in OPERATORS and node.domain in STANDARD_DOMAINS:
            while name in layers:  # two branches may use one name
                name = f"{name}#{len(layers)}"
            layers[name] = _layer(model, node, scope, f"node {name!r}", ignore)
        elif node.domain.startswith("com.microsoft") and node.op_type.endswith(tuple(OPERATORS)):
            raise ValueError(f"node {name!r} is a {node.op_type}, which cannot be represented. Use the float model.")
    if not layers:
        raise ValueError("it has no RNN, GRU or LSTM node. A cell that was exported as a loop of matmuls is not one.")
    return layers


def _layer(model: Model, node: Any, scope: Scope, owner: str, ignore: Collection[str]) -> jaxrnn.Cell:
    kind, order = OPERATORS[node.op_type]
    options = model.attributes(node)
    direction = options.pop("direction", "forward")
    if not isinstance(direction, str) or direction not in DIRECTIONS:
        raise common.refuse(owner, "direction", direction, f"It must be one of {', '.join(DIRECTIONS)}.")
    count = DIRECTIONS[direction]
    activations = _activations(owner, node.op_type, options.pop("activations", None), count)
    reset_after = kind == "GRU" and bool(_integer(owner, options, "linear_before_reset", 0))
    weights = common.Weights(owner, _weights(model, node, scope, owner, ignore))
    size = _integer(owner, options, "hidden_size", weights.shape("R", 3)[2])
    for option, value in options.items():
        if option not in WITHOUT_EFFECT and (option, value) != ("input_forget", 0):
            raise common.refuse(owner, option, value, common.WRITE_A_CELL)

    width = len(order) * size
    input_weights = weights.take("W", count, width, weights.shape("W", 3)[2])
    state_weights = weights.take("R", count, width, size)
    biases = weights.take_optional("B", count, 2 * width)
    peepholes = weights.take_optional("P", count, 3 * size) if kind == "LSTM" else None
    weights.finish()
    cells = []
    for index, activation in enumerate(activations):
        input_bias, state_bias = (None, None) if biases is None else np.split(biases[index], 2)
        arrays = input_weights[index].T, state_weights[index].T, input_bias, state_bias
        cell = common.build(kind, *arrays, order=order, activation=activation, reset_after=reset_after)
        cells.append(cell if peepholes is None else _with_peepholes(cell, peepholes[index]))
    if direction == "bidirectional":
        return jaxrnn.Bidirectional(cells[0], cells[1])
    return common.backwards(cells[0]) if direction == "reverse" else cells[0]


def _integer(owner: str, options: dict[str, Any], name: str, default: int) -> int:
    if not isinstance(value := options.pop(name, default), int):
        raise common.refuse(owner, name, value, "It must be an integer.")
    return value


def _activations(owner: str, operator: str, given: Any, count: int) -> list[Any]:
    """The activation of each direction, which only a plain RNN may choose."""
    default = DEFAULT_ACTIVATIONS[operator] * count
    names = [str(name).lower() for name in given] if isinstance(given, list) and given else default
    if operator == "RNN":
        # The attribute's default lists two, whatever the direction.
        if len(names) not in (count, 2) or not set(names[:count]) <= ACTIVATIONS.keys():
            raise common.refuse(owner, "activations", given, f"Each direction needs one of {', '.join(ACTIVATIONS)}.")
        return [ACTIVATIONS[name] for name in names[:count]]
    if names != default:
        raise common.refuse(owner, "activations", given, f"Only {default} can. {common.WRITE_A_CELL}")
    return [jnp.tanh] * count


def _weights(model: Model, node: Any, scope: Scope, owner: str, ignore: Collection[str]) -> dict[str, np.ndarray]:
    weights = {}
    for role, name in zip(INPUTS[1:], node.input[1:], strict=False):
        if not name or role in ignore:
            continue
        if role in RUN_TIME_INPUTS:
            if model.holds_stored_values(name, scope):
                raise ValueError(
                    f"{owner}: the file fixes {role} to {name!r}, which a layer cannot hold. "
                    f"Import with ignore=[{role!r}], and pass those values to scan."
                )
        elif (value := model.constant(name, scope)) is not None:
            weights[role] = value
        else:
            raise ValueError(
                f"{owner}: its weight {role}, {name!r}, is an input or is computed, and is not stored in the file. "
                "Export the model with its parameters and with constant folding."
            )
    return weights


def _with_peepholes(cell: jaxrnn.LSTM, peepholes: np.ndarray) -> jaxrnn.Cell:
    peephole_weight = jnp.asarray(common.reordered(peepholes, "iof", "ifo"))
    return jaxrnn.PeepholeLSTM(cell.input_weight, cell.state_weight, cell.bias, peephole_weight)
