"""Recurrent networks for JAX: write a cell for one example and one step, and run it over real batches."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxrnn.backends.portable import cuda_graph_options
from jaxrnn.cell import Cell, call, static
from jaxrnn.cells.elman import Elman
from jaxrnn.cells.gru import GRU
from jaxrnn.cells.indrnn import IndRNN
from jaxrnn.cells.layer_norm_lstm import LayerNormLSTM
from jaxrnn.cells.lru import LRU, LRUState
from jaxrnn.cells.lstm import LSTM, LSTMState
from jaxrnn.cells.min_gru import MinGRU
from jaxrnn.cells.min_lstm import MinLSTM
from jaxrnn.cells.peephole_lstm import PeepholeLSTM
from jaxrnn.cells.projected_lstm import ProjectedLSTM
from jaxrnn.cells.slstm import SLSTM, SLSTMState
from jaxrnn.core.report import Report, explain
from jaxrnn.core.running import encode, initial_state, scan, step
from jaxrnn.layers.bidirectional import Bidirectional
from jaxrnn.layers.dropout import Dropout
from jaxrnn.layers.embedding import Embedding
from jaxrnn.layers.frozen import Frozen
from jaxrnn.layers.functions import as_cell, as_layer
from jaxrnn.layers.linear import Linear
from jaxrnn.layers.norm import LayerNorm
from jaxrnn.layers.regularisers.recurrent_dropout import RecurrentDropout
from jaxrnn.layers.regularisers.weight_drop import WeightDrop
from jaxrnn.layers.regularisers.zoneout import Zoneout
from jaxrnn.layers.stack import Stack
from jaxrnn.layers.tied import Tied
from jaxrnn.layers.window import Window
from jaxrnn.layers.wrappers import Residual, WithState
from jaxrnn.losses import cross_entropy, l1_loss, l2_loss
from jaxrnn.masks import length_mask, resets_from_dones

if TYPE_CHECKING:
    from jaxrnn import analysis, initializers, interop, language, training
    from jaxrnn.feedback import rollout
    from jaxrnn.interop import from_flax, from_keras, from_onnx, from_torch, to_torch
    from jaxrnn.storage import load, save
    from jaxrnn.training import fit, pad

__all__ = [
    "GRU",
    "LRU",
    "LSTM",
    "SLSTM",
    "Bidirectional",
    "Cell",
    "Dropout",
    "Elman",
    "Embedding",
    "Frozen",
    "IndRNN",
    "LRUState",
    "LSTMState",
    "LayerNorm",
    "LayerNormLSTM",
    "Linear",
    "MinGRU",
    "MinLSTM",
    "PeepholeLSTM",
    "ProjectedLSTM",
    "RecurrentDropout",
    "Report",
    "Residual",
    "SLSTMState",
    "Stack",
    "Tied",
    "WeightDrop",
    "Window",
    "WithState",
    "Zoneout",
    "analysis",
    "as_cell",
    "as_layer",
    "call",
    "cross_entropy",
    "cuda_graph_options",
    "encode",
    "explain",
    "fit",
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_torch",
    "initial_state",
    "initializers",
    "interop",
    "l1_loss",
    "l2_loss",
    "language",
    "length_mask",
    "load",
    "pad",
    "resets_from_dones",
    "rollout",
    "save",
    "scan",
    "static",
    "step",
    "to_torch",
    "training",
]

# These are built on the names above, and load when first used.
_MODULES = "analysis", "initializers", "interop", "language", "training"
_HOMES = {
    **dict.fromkeys(("fit", "pad"), "training"),
    **dict.fromkeys(("from_flax", "from_keras", "from_onnx", "from_torch", "to_torch"), "interop"),
    **dict.fromkeys(("load", "save"), "storage"),
    "rollout": "feedback",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxrnn.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxrnn.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxrnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
