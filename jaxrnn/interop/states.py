"""States from and to other libraries.

Every library lists one state for each cell, layer by layer and forwards before backwards. They differ
in how they group the list. Each function takes the jaxrnn layer first, and checks the state against it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.interop import common


def state_from_torch(layer: jaxrnn.Cell, state: Any, *, cell: bool = False) -> Any:
    """From torch's `h` or `(h, c)`, each [layers * directions, *batch, H], or [*batch, H] for a torch `cell`."""
    arrays = [_as_jax(array) for array in _as_list(state)]
    return _from_stacked(layer, [array[None] for array in arrays] if cell else arrays)


def state_to_torch(layer: jaxrnn.Cell, state: Any, *, cell: bool = False) -> Any:
    """The inverse of `state_from_torch`, as tensors."""
    arrays = _stacked(layer, state)
    if cell and len(arrays[0]) != 1:
        raise ValueError(f"cell=True is for one cell, but the layer has {len(arrays[0])}.")
    return _single_or_tuple([common.to_tensor(array[0] if cell else array) for array in arrays])


def state_from_onnx(layer: jaxrnn.Cell, state: Any, *, layout: int = 0) -> Any:
    """From ONNX's `h` or `(h, c)`, each [directions, batch, H], or [batch, directions, H] with `layout=1`."""
    return _from_stacked(layer, [jnp.swapaxes(_as_jax(array), 0, _checked(layout)) for array in _as_list(state)])


def state_to_onnx(layer: jaxrnn.Cell, state: Any, *, layout: int = 0) -> Any:
    """The inverse of `state_from_onnx`, as NumPy arrays."""
    return _single_or_tuple([np.swapaxes(array, 0, _checked(layout)).copy() for array in _stacked(layer, state)])


def state_from_keras(layer: jaxrnn.Cell, state: Any) -> Any:
    """From Keras's list of states, such as `[h, c]`, or `[h, c, backward_h, backward_c]`."""
    return _assembled(layer, [_as_jax(array) for array in jax.tree.leaves(state)])


def state_to_keras(layer: jaxrnn.Cell, state: Any) -> list[Any]:
    """The inverse of `state_from_keras`. Stacked cells get a list each."""
    cells = [jax.tree.leaves(part) for part in _cell_states(layer, state)]
    return cells if isinstance(layer, jaxrnn.Stack) else jax.tree.leaves(cells)


def state_from_flax(layer: jaxrnn.Cell, state: Any) -> Any:
    """From Flax's carry: `h`, or `(c, h)` for an LSTM, or a pair of those for two directions."""
    flax_order = [_swapped(part) for part in _cell_shapes(layer)]
    given = jax.tree.leaves(state)
    _check_count(flax_order, given)
    parts = jax.tree.unflatten(jax.tree.structure(flax_order), map(jnp.asarray, given))
    return _assembled(layer, jax.tree.leaves([_swapped(part) for part in parts]))


def state_to_flax(layer: jaxrnn.Cell, state: Any) -> Any:
    """The inverse of `state_from_flax`."""
    return _single_or_tuple([_swapped(part) for part in _cell_states(layer, state)])


def _cell_shapes(layer: jaxrnn.Cell) -> list[Any]:
    """The form of each cell's state, for one example."""
    return jax.tree.leaves(_template(layer), is_leaf=_is_lstm_state)


def _cell_states(layer: jaxrnn.Cell, state: Any) -> list[Any]:
    """`state`, checked, as an array or an `LSTMState` for each cell."""
    wanted: Any = jax.tree.structure(_template(layer))
    given: Any = jax.tree.structure(state)
    if given != wanted:
        raise ValueError(f"state must be a jaxrnn state of this layer, {wanted}, but is {given}.")
    return jax.tree.leaves(_assembled(layer, jax.tree.leaves(state)), is_leaf=_is_lstm_state)


def _template(layer: jaxrnn.Cell) -> Any:
    if not isinstance(layer, jaxrnn.Cell):
        raise TypeError(f"The first argument must be the jaxrnn layer, but is of type {type(layer).__name__}.")
    template = jax.eval_shape(layer.initial_state)
    if not jax.tree.leaves(template):
        raise ValueError(f"This {type(layer).__name__} has no state to convert.")
    return template


def _assembled(layer: jaxrnn.Cell, arrays: list[Any]) -> Any:
    """The layer's state from its arrays in order."""
    wanted, structure = jax.tree.flatten(_template(layer))
    _check_count(wanted, arrays)
    batch = arrays[0].shape[: arrays[0].ndim - wanted[0].ndim]
    if [array.shape for array in arrays] != [batch + part.shape for part in wanted]:
        raise ValueError(
            f"This layer's state is arrays of shapes {[part.shape for part in wanted]} behind the same batch axes, "
            f"but the state given has {[array.shape for array in arrays]}."
        )
    return jax.tree.unflatten(structure, arrays)


def _check_count(wanted: Any, given: Sequence[Any]) -> None:
    if len(given) != (count := len(jax.tree.leaves(wanted))):
        raise ValueError(f"This layer's state has {count} arrays (an LSTM has two), but {len(given)} were given.")


def _from_stacked(layer: jaxrnn.Cell, arrays: list[jax.Array]) -> Any:
    cells = _cell_shapes(layer)
    _check_count(cells[0], arrays)
    if any(array.ndim < 2 or len(array) != len(cells) for array in arrays):
        raise ValueError(
            f"The state must have an axis of {len(cells)} for this layer's layers and directions, but has shapes "
            f"{[array.shape for array in arrays]}. Check cell= (for torch) or layout= (for ONNX)."
        )
    return _assembled(layer, [array[index] for index in range(len(cells)) for array in arrays])


def _stacked(layer: jaxrnn.Cell, state: Any) -> list[np.ndarray]:
    cells = [[np.asarray(array) for array in _as_list(part)] for part in _cell_states(layer, state)]
    if len({tuple(array.shape for array in arrays) for arrays in cells}) > 1:
        raise ValueError("The layer's cells differ in kind or size, so their states cannot be stacked. Convert each.")
    return [np.stack(arrays) for arrays in zip(*cells, strict=True)]


def _checked(layout: int) -> int:
    if layout not in (0, 1):
        raise ValueError(f"layout must be the ONNX node's, 0 or 1, but is {layout!r}.")
    return layout


def _swapped(part: Any) -> Any:
    return part[::-1] if isinstance(part, tuple) else part


def _as_list(state: Any) -> list[Any]:
    return list(state) if isinstance(state, tuple | list) else [state]


def _single_or_tuple(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts)


def _as_jax(array: Any) -> jax.Array:
    return array if isinstance(array, jax.Array) else jnp.asarray(common.to_numpy(array))


def _is_lstm_state(node: Any) -> bool:
    return isinstance(node, jaxrnn.LSTMState)
