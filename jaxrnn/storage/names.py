"""The names that a file may use: the only classes and functions that loading can reach.

Stored files depend on every name here, and on the fields of every class. Add to them; when the code is
renamed, keep the stored name.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn.interop import merges

CLASSES: dict[str, type] = {
    "Elman": jaxrnn.Elman,
    "GRU": jaxrnn.GRU,
    "IndRNN": jaxrnn.IndRNN,
    "LRU": jaxrnn.LRU,
    "LSTM": jaxrnn.LSTM,
    "LayerNormLSTM": jaxrnn.LayerNormLSTM,
    "MinGRU": jaxrnn.MinGRU,
    "MinLSTM": jaxrnn.MinLSTM,
    "PeepholeLSTM": jaxrnn.PeepholeLSTM,
    "ProjectedLSTM": jaxrnn.ProjectedLSTM,
    "SLSTM": jaxrnn.SLSTM,
    "Bidirectional": jaxrnn.Bidirectional,
    "Dropout": jaxrnn.Dropout,
    "Embedding": jaxrnn.Embedding,
    "Frozen": jaxrnn.Frozen,
    "LayerNorm": jaxrnn.LayerNorm,
    "Linear": jaxrnn.Linear,
    "RecurrentDropout": jaxrnn.RecurrentDropout,
    "Residual": jaxrnn.Residual,
    "Stack": jaxrnn.Stack,
    "Tied": jaxrnn.Tied,
    "WeightDrop": jaxrnn.WeightDrop,
    "Window": jaxrnn.Window,
    "WithState": jaxrnn.WithState,
    "Zoneout": jaxrnn.Zoneout,
    "LSTMState": jaxrnn.LSTMState,
    "LRUState": jaxrnn.LRUState,
    "SLSTMState": jaxrnn.SLSTMState,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "celu": jax.nn.celu,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
    "glu": jax.nn.glu,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_silu": jax.nn.hard_silu,
    "hard_tanh": jax.nn.hard_tanh,
    "identity": jax.nn.identity,
    "leaky_relu": jax.nn.leaky_relu,
    "log_sigmoid": jax.nn.log_sigmoid,
    "log_softmax": jax.nn.log_softmax,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "soft_sign": jax.nn.soft_sign,
    "softmax": jax.nn.softmax,
    "softplus": jax.nn.softplus,
    "abs": jnp.abs,
    "add": jnp.add,
    "exp": jnp.exp,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "multiply": jnp.multiply,
    "ravel": jnp.ravel,
    "sin": jnp.sin,
    "square": jnp.square,
    "tanh": jnp.tanh,
    "backward_only": merges.backward_only,
    "pair": merges.pair,
}
