"""Recurrent networks for JAX: write a cell for one example and one step, and run it over real batches."""

from jaxrnn.cell import Cell, call, static
from jaxrnn.cells.elman import Elman
from jaxrnn.cells.gru import GRU
from jaxrnn.cells.lstm import LSTM, LSTMState
from jaxrnn.core.report import Report, explain
from jaxrnn.core.running import encode, initial_state, scan, step
from jaxrnn.layers.bidirectional import Bidirectional
from jaxrnn.layers.dropout import Dropout
from jaxrnn.layers.embedding import Embedding
from jaxrnn.layers.functions import as_cell, as_layer
from jaxrnn.layers.linear import Linear
from jaxrnn.layers.stack import Stack
from jaxrnn.layers.wrappers import Residual, WithState
from jaxrnn.losses import cross_entropy, l1_loss, l2_loss
from jaxrnn.masks import length_mask, resets_from_dones

__all__ = [
    "GRU",
    "LSTM",
    "Bidirectional",
    "Cell",
    "Dropout",
    "Elman",
    "Embedding",
    "LSTMState",
    "Linear",
    "Report",
    "Residual",
    "Stack",
    "WithState",
    "as_cell",
    "as_layer",
    "call",
    "cross_entropy",
    "encode",
    "explain",
    "initial_state",
    "l1_loss",
    "l2_loss",
    "length_mask",
    "resets_from_dones",
    "scan",
    "static",
    "step",
]
