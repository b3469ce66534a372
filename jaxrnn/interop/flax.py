"""From Flax Linen and NNX, whose matrices are (in, H) for each gate, or fused in jaxrnn's order."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.interop import common

MODULES = "flax.linen.recurrent", "flax.nnx.nn.recurrent"
CELLS = {"SimpleCell": "Elman", "GRUCell": "GRU", "LSTMCell": "LSTM", "OptimizedLSTMCell": "LSTM"}
LINEN_BIASES = ("i", "ir", "iz", "in", "hn", "hi", "hf", "hg", "ho")  # the dense layers of its cells that have one


def from_flax(module: Any, variables: Mapping[str, Any] | None = None) -> jaxrnn.Cell:
    """The layer that a Flax `SimpleCell`, `GRUCell`, `LSTMCell` or `OptimizedLSTMCell` computes.

    An `RNN` or a `Bidirectional` of them is taken too. An NNX module holds its weights. A Linen module
    needs `variables`, with or without the "params" level, unless it is bound.

    >>> from flax import linen
    >>> cell = linen.GRUCell(4)
    >>> variables = cell.init(jax.random.key(0), jnp.zeros(4), jnp.zeros(3))
    >>> jaxrnn.from_flax(cell, variables).candidate_bias.shape
    (4,)
    """
    _class(module)
    if not _is_linen(module):
        if variables is not None:
            raise TypeError("from_flax: an NNX module holds its own weights, so leave out variables.")
        return _layer(module)
    if variables is None:
        if module.scope is None:
            raise TypeError("from_flax: a Linen module holds no weights. Pass them: from_flax(module, variables).")
        return _layer(module)
    if not isinstance(variables, Mapping):
        raise TypeError(f"from_flax: variables must be a dict of parameters, but is a {type(variables).__name__}.")
    params = variables.get("params", variables)
    layer = _layer(bound := module.bind({"params": params}))
    unused = {name: array for name, array in _named(params).items() if not name.startswith(_cell_paths(bound))}
    common.Weights("from_flax", unused).finish("Pass the variables of this module alone.")
    return layer


def _class(module: Any) -> str:
    name = common.library_class(module, "__call__", *MODULES)
    if name is None or name not in (*CELLS, "RNN", "Bidirectional"):
        raise TypeError(
            f"from_flax takes Flax's {', '.join(CELLS)}, RNN and Bidirectional, with their own __call__ intact, but "
            f"got {common.kind_of(module)}. Any other cell runs under jaxrnn.scan through jaxrnn.as_cell."
        )
    return name


def _is_linen(module: Any) -> bool:
    return common.library_class(module, "__call__", MODULES[0]) is not None


def _cell_paths(module: Any) -> tuple[str, ...]:
    """Where the cells of a bound Linen module keep their parameters."""
    if _class(module) == "Bidirectional":
        return _cell_paths(module.forward_rnn) + _cell_paths(module.backward_rnn)
    return _cell_paths(module.cell) if _class(module) == "RNN" else ("".join(f"{part}/" for part in module.path),)


def _layer(module: Any) -> jaxrnn.Cell:
    name = _class(module)
    if name == "Bidirectional":  # which sets the directions of its two RNNs itself
        merge = _merge(module)
        return jaxrnn.Bidirectional(_rnn_cell(module.forward_rnn), _rnn_cell(module.backward_rnn), merge)
    if name == "RNN" and module.reverse and not module.keep_order:
        fix = "Without keep_order=True it reverses the order of the outputs. Set that, and flip the outputs yourself."
        raise common.refuse("from_flax", "reverse", True, fix)
    if name == "RNN":
        return common.backwards(_cell(module.cell)) if module.reverse else _cell(module.cell)
    return _cell(module)


def _rnn_cell(rnn: Any) -> jaxrnn.Cell:
    if _class(rnn) != "RNN":
        raise TypeError(f"from_flax: each direction of a Bidirectional must be an RNN, not a {type(rnn).__name__}.")
    return _cell(rnn.cell)


def _merge(module: Any) -> str:
    if module.merge_fn in (jnp.add, operator.add):
        return "sum"
    if any(module.merge_fn is getattr(sys.modules.get(name), "_concatenate", None) for name in MODULES):
        return "concat"
    fix = "It sees whole sequences. Import the two cells, and give jaxrnn.Bidirectional a merge for one step."
    raise common.refuse("from_flax", "merge_fn", module.merge_fn, fix)


def _cell(cell: Any) -> jaxrnn.Cell:
    if (kind := CELLS.get(_class(cell))) is None:
        raise TypeError(f"from_flax: an RNN must hold one of {', '.join(CELLS)}, but holds a {type(cell).__name__}.")
    owner = f"from_flax({type(cell).__name__})"
    fix = "Run the Flax cell itself under jaxrnn.scan, through jaxrnn.as_cell."
    if cell.carry_init not in (None, jax.nn.initializers.zeros):
        raise common.refuse(owner, "carry_init", cell.carry_init, "Import it without, and pass the state to scan.")
    if kind != "Elman" and cell.gate_fn not in (jax.nn.sigmoid, jax.lax.logistic):
        raise common.refuse(owner, "gate_fn", cell.gate_fn, fix)
    if kind != "Elman" and cell.activation_fn not in (jnp.tanh, jax.lax.tanh):
        raise common.refuse(owner, "activation_fn", cell.activation_fn, fix)
    weights = common.Weights(owner, _parameters(cell))
    size = cell.features if _is_linen(cell) else cell.hidden_features
    input_weight, input_bias = _dense(weights, kind, "i", None, size, _is_linen(cell))
    state_weight, state_bias = _dense(weights, kind, "h", size, size, _is_linen(cell))
    weights.finish(fix)
    if getattr(cell, "residual", False):
        state_weight = state_weight + np.eye(size, dtype=state_weight.dtype)  # h is added before the activation
    return common.build(kind, input_weight, state_weight, input_bias, state_bias, activation=cell.activation_fn)


def _parameters(cell: Any) -> dict[str, Any]:
    if _is_linen(cell):
        return _named(cell.variables.get("params", {}))
    from flax import nnx

    named = _named(nnx.to_pure_dict(nnx.state(cell, nnx.Param)))
    return {name.replace("if_/", "if/"): array for name, array in named.items()}


def _named(params: Any) -> dict[str, Any]:
    from flax.core import meta

    leaves = jax.tree.leaves_with_path(meta.unbox(params))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _dense(
    weights: common.Weights, kind: str, side: str, rows: int | None, size: int, is_linen: bool
) -> tuple[np.ndarray, np.ndarray | None]:
    """The matrix and bias of all gates, for the input ("i") or for the state ("h"). A gate without a bias gets 0."""
    gates = common.GATES[kind]
    if f"dense_{side}/kernel" in weights:
        names, size = [f"dense_{side}"], size * len(gates)
    else:
        names = [side] if kind == "Elman" else [side + gate for gate in gates]
    rows = rows or weights.shape(f"{names[0]}/kernel", 2)[0]
    matrix = np.concatenate([weights.take(f"{name}/kernel", rows, size) for name in names], axis=1)
    biased = [name for name in names if (name in LINEN_BIASES if is_linen else f"{name}/bias" in weights)]
    biases = [weights.take(f"{name}/bias", size) if name in biased else None for name in names]
    if all(bias is None for bias in biases):
        return matrix, None
    return matrix, np.concatenate([np.zeros(size, matrix.dtype) if bias is None else bias for bias in biases])
