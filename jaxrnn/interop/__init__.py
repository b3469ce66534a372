"""Weights and states from and to other libraries, none of which is imported until it is needed."""

from jaxrnn.interop.flax import from_flax
from jaxrnn.interop.keras import from_keras
from jaxrnn.interop.onnx import from_onnx
from jaxrnn.interop.states import (
    state_from_flax,
    state_from_keras,
    state_from_onnx,
    state_from_torch,
    state_to_flax,
    state_to_keras,
    state_to_onnx,
    state_to_torch,
)
from jaxrnn.interop.torch import from_torch
from jaxrnn.interop.torch_export import to_torch

__all__ = [
    "from_flax",
    "from_keras",
    "from_onnx",
    "from_torch",
    "state_from_flax",
    "state_from_keras",
    "state_from_onnx",
    "state_from_torch",
    "state_to_flax",
    "state_to_keras",
    "state_to_onnx",
    "state_to_torch",
    "to_torch",
]
