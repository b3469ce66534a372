"""What all importers do: read arrays, check their shapes, reorder gates and merge biases."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.interop import merges

GATES = {"Elman": "h", "GRU": "rzn", "LSTM": "ifgo"}  # in jaxrnn's order
WRITE_A_CELL = "Write the cell as a jaxrnn.Cell, and give it the weights yourself."


def to_numpy(array: Any) -> np.ndarray:
    """A copy, so that training the source further leaves the import alone."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        if array.dtype == torch.bfloat16:  # which `numpy()` refuses
            return to_numpy(array.detach().view(torch.int16)).view(jnp.bfloat16)
        return array.numpy(force=True).copy()
    return np.array(array.numpy() if hasattr(array, "numpy") else array)


def to_tensor(array: Any) -> Any:
    """A copy as a torch tensor."""
    import torch

    array = np.array(array, order="C")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def library_class(source: Any, method: str, *modules: str) -> str | None:
    """The name of the class that gives `source` its `method`, if it comes from one of `modules`.

    A subclass that keeps the method counts as its parent. One that replaces it computes who knows what.
    """
    owner = next((kind for kind in type(source).__mro__ if method in vars(kind)), None)
    return owner.__name__ if owner is not None and owner.__module__.startswith(modules) else None


class Weights:
    """A source's arrays by name. Each is taken once, so that what is left over can be refused."""

    def __init__(self, owner: str, arrays: Mapping[str, Any]) -> None:
        self.owner = owner
        self.left = dict(arrays)

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def shape(self, name: str, rank: int) -> tuple[int, ...]:
        if name not in self.left:
            raise ValueError(f"{self.owner}: the weight {name!r} is missing.")
        shape = tuple(np.shape(self.left[name]))
        if len(shape) != rank or 0 in shape:
            raise ValueError(f"{self.owner}: {name!r} must be a non-empty array of rank {rank}, but has shape {shape}.")
        return shape

    def take(self, name: str, *shape: int) -> np.ndarray:
        if (found := self.shape(name, len(shape))) != shape:
            raise ValueError(f"{self.owner}: {name!r} must have shape {shape} to fit the others, but has {found}.")
        array = to_numpy(self.left.pop(name))
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"{self.owner}: {name!r} must be floating-point, but is {array.dtype}. Dequantise it.")
        return array

    def take_optional(self, name: str, *shape: int) -> np.ndarray | None:
        return self.take(name, *shape) if name in self else None

    def finish(self, fix: str = WRITE_A_CELL) -> None:
        if self.left:
            names = ", ".join(map(repr, list(self.left)[:6])) + ", ..." * (len(self.left) > 6)
            raise ValueError(f"{self.owner}: the imported layer has no place for {names}. {fix}")


def reordered(array: np.ndarray, order: str, wanted: str) -> np.ndarray:
    """`array`, whose last axis holds one block for each letter of `order`, with the blocks as `wanted`."""
    blocks = dict(zip(order, np.split(array, len(order), axis=-1), strict=True))
    return np.concatenate([blocks[gate] for gate in wanted], axis=-1)


def build(
    kind: str,
    input_weight: np.ndarray,
    state_weight: np.ndarray,
    input_bias: np.ndarray | None,
    state_bias: np.ndarray | None,
    *,
    order: str | None = None,
    activation: Callable[[jax.Array], jax.Array] = jnp.tanh,
    reset_after: bool = True,
) -> Any:
    """The cell of that `kind`, from matrices of shape (in, gates * H) and biases whose gates are in `order`."""

    def ours(array: np.ndarray) -> np.ndarray:
        return reordered(array, order or GATES[kind], GATES[kind])

    bias: Any = None
    candidate_bias: Any = None
    if biases := [ours(part) for part in (input_bias, state_bias) if part is not None]:
        if kind == "GRU" and reset_after:  # the reset gate scales this part, so it cannot join the rest
            size = len(state_weight)
            candidate_bias = np.zeros(size, biases[-1].dtype)
            if state_bias is not None:
                candidate_bias, biases[-1][-size:] = biases[-1][-size:].copy(), 0
        bias = sum(biases[1:], biases[0])
    cell: Any
    if kind == "GRU":
        cell = functools.partial(jaxrnn.GRU, candidate_bias=candidate_bias, reset_after=reset_after)
    else:
        cell = jaxrnn.LSTM if kind == "LSTM" else functools.partial(jaxrnn.Elman, activation=activation)
    return jax.tree.map(jnp.asarray, cell(ours(input_weight), ours(state_weight), bias))


def backwards(cell: jaxrnn.Cell) -> jaxrnn.Bidirectional:
    """A layer that reads from each row's end under a plain `scan`. Its state is `((), state)`."""
    return jaxrnn.Bidirectional(jaxrnn.Stack((), input_rank=1), cell, merges.backward_only)


def kind_of(source: Any) -> str:
    return f"the class {source.__name__}, not an instance" if isinstance(source, type) else f"a {type(source).__name__}"


def refuse(owner: str, option: str, value: Any, fix: str) -> ValueError:
    text = getattr(value, "__name__", None) or repr(value)
    return ValueError(f"{owner}: {option}={text:.80} cannot be represented. {fix}")
