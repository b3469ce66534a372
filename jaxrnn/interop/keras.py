"""From Keras, whose matrices are (in, gates * H), with a GRU's gates in the order z, r, n."""

from __future__ import annotations

import warnings
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn.interop import common, merges

SEQUENCE_LAYERS = ("RNN", "SimpleRNN", "GRU", "LSTM")
CELLS = {"SimpleRNNCell": ("Elman", "h"), "GRUCell": ("GRU", "zrn"), "LSTMCell": ("LSTM", "ifgo")}
MERGES: dict[str | None, Any] = {
    "concat": "concat",
    "sum": "sum",
    "ave": "mean",
    "mul": jnp.multiply,
    None: merges.pair,
}
ACTIVATIONS: dict[str, Any] = {
    "elu": jax.nn.elu,
    "linear": jax.nn.identity,
    "relu": jax.nn.relu,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "tanh": jnp.tanh,
}


def from_keras(layer: Any) -> jaxrnn.Cell:
    """The layer that a built Keras `SimpleRNN`, `GRU`, `LSTM`, `RNN` or `Bidirectional`, or a cell, computes.

    `scan` gives what `return_sequences=True` does, and `encode` what `False` does. Dropout inside the
    Keras layer only affects training, and is left behind with a warning.
    """
    left_behind: set[str] = set()
    imported = _layer(layer, left_behind)
    if left_behind:
        warnings.warn(
            f"from_keras: {layer.name!r} trains with {' and '.join(sorted(left_behind))}, which the imported layer "
            "does not. Its predictions are the same. To train it further, add jaxrnn.Dropout or "
            "jaxrnn.RecurrentDropout.",
            stacklevel=2,
        )
    return imported


def _class(layer: Any) -> str | None:
    return common.library_class(layer, "call", "keras.")


def _layer(layer: Any, left_behind: set[str], go_backwards: bool = False) -> jaxrnn.Cell:
    name = _class(layer)
    if name == "Bidirectional":
        forward = _layer(layer.forward_layer, left_behind)
        backward = _layer(layer.backward_layer, left_behind, go_backwards=True)
        return jaxrnn.Bidirectional(forward, backward, MERGES[layer.merge_mode])
    if name in SEQUENCE_LAYERS:
        if bool(layer.go_backwards) != go_backwards:
            fix = (
                "It reverses the order of the outputs. Import layer.cell, run it with scan(..., reverse=True), and "
                "flip the outputs if you need Keras's order."
            )
            raise common.refuse(f"from_keras({layer.name!r})", "go_backwards", layer.go_backwards, fix)
        return _layer(layer.cell, left_behind)
    if name == "StackedRNNCells":
        return jaxrnn.Stack([_layer(cell, left_behind) for cell in layer.cells])
    if name not in CELLS:
        raise TypeError(
            f"from_keras takes Keras's {', '.join(SEQUENCE_LAYERS)}, Bidirectional and their cells, with their own "
            f"call method intact, but got {common.kind_of(layer)}. From a model, pass model.get_layer(name)."
        )
    left_behind.update(
        f"{option}={rate}" for option in ("dropout", "recurrent_dropout") if (rate := getattr(layer, option))
    )
    return _cell(layer, *CELLS[name])


def _cell(cell: Any, kind: str, order: str) -> jaxrnn.Cell:
    owner = f"from_keras({cell.name!r})"
    if not cell.built:
        raise ValueError(f"{owner}: the layer has no weights yet. Build it, call it once, or load its model.")
    activation = _activation(owner, cell, "activation", tuple(ACTIVATIONS) if kind == "Elman" else ("tanh",))
    if kind != "Elman":
        _activation(owner, cell, "recurrent_activation", ("sigmoid",))
    weights = common.Weights(owner, {variable.name: variable for variable in cell.weights})
    width, reset_after = len(order) * cell.units, kind == "GRU" and bool(cell.reset_after)
    input_weight = weights.take("kernel", weights.shape("kernel", 2)[0], width)
    state_weight = weights.take("recurrent_kernel", cell.units, width)
    input_bias = state_bias = None
    if cell.use_bias and reset_after:
        input_bias, state_bias = weights.take("bias", 2, width)
    elif cell.use_bias:
        input_bias = weights.take("bias", width)
    weights.finish()
    return common.build(
        kind,
        input_weight,
        state_weight,
        input_bias,
        state_bias,
        order=order,
        activation=activation,
        reset_after=reset_after,
    )


def _activation(owner: str, cell: Any, option: str, allowed: tuple[str, ...]) -> Any:
    function = getattr(cell, option)
    name = getattr(function, "__name__", None)
    if name not in allowed or not function.__module__.startswith("keras."):
        fix = f"It must be Keras's own {' or '.join(allowed)}. {common.WRITE_A_CELL}"
        raise common.refuse(owner, option, function, fix)
    return ACTIVATIONS[name]
