"""Arrays and layers that training leaves alone."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.cell import Cell, PyTree, call, static


class _Contents:
    """A private copy of a pytree that compares by value, as a part of a tree's structure must."""

    def __init__(self, value: PyTree) -> None:
        leaves, self.structure = jax.tree.flatten(value)
        self.leaves = tuple(map(_copied, leaves))
        digest = hashlib.sha256()
        for leaf in self.leaves:
            array = np.asarray(leaf)
            digest.update(f"{type(leaf).__name__} {array.dtype} {array.shape}".encode())
            digest.update(array.tobytes())
        self.digest = digest.digest()

    def tree(self) -> PyTree:
        return jax.tree.unflatten(self.structure, self.leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Contents, (self.tree(),)  # so that each layer in it is pickled in its own way

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Contents) and (self.digest, self.structure) == (other.digest, other.structure)

    def __hash__(self) -> int:
        return hash(self.digest)


def _copied(leaf: Any) -> Any:
    """On the host, so that neither a donated buffer nor a write to the caller's array reaches it."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            "Frozen needs concrete arrays, but was given a traced one. Make it outside jit, grad, vmap and eval_shape, "
            "and pass it in. To hold a traced value out of one gradient, use jax.lax.stop_gradient."
        )
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        if jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool:
            copy = np.array(leaf)
            copy.flags.writeable = False
            return copy
    elif isinstance(leaf, int | float):
        return leaf
    raise TypeError(f"Frozen holds a layer, an array of numbers or a pytree of them, but was given {leaf!r}.")


class Frozen(Cell):
    """Holds an array, a pytree or a whole layer where no gradient or optimiser can reach it.

    It has no leaves, so weight decay does not see it either. `value` is what it holds. A frozen layer
    runs as that layer does, and gradients still pass through it to its inputs and its state. A frozen
    array may stand for a weight of a built-in layer.

    The arrays become constants of the compiled program: other values mean another compilation.

    >>> cell = jaxrnn.Elman.init(jax.random.key(0), 3, 8)
    >>> reservoir = cell.replace(state_weight=jaxrnn.Frozen(cell.state_weight))
    >>> [leaf.shape for leaf in jax.tree.leaves(reservoir)], reservoir.state_weight.value.shape
    ([(3, 8), (8,)], (8, 8))
    >>> jaxrnn.scan(jaxrnn.Frozen(cell), jnp.ones((2, 5, 3)))[1].shape
    (2, 5, 8)
    """

    _contents: _Contents = static()

    def __init__(self, value: PyTree = None, *, _contents: _Contents | None = None) -> None:
        keeps_contents = value is None and _contents is not None
        object.__setattr__(self, "_contents", _contents if keeps_contents else _Contents(value))

    @property
    def on_host(self) -> PyTree:
        """`value` with NumPy arrays, which needs no copy and keeps all 64 bits. They are read-only."""
        return self._contents.tree()

    @property
    def value(self) -> PyTree:
        return jax.tree.map(lambda a: jnp.array(a) if isinstance(a, np.ndarray) else a, self.on_host)

    # As an array.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.on_host.shape

    def __len__(self) -> int:
        return len(self.on_host)

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __bool__(self) -> bool:
        return True  # or Python would ask a frozen layer for its length

    # As a layer.

    def _layer(self) -> Cell:
        """The layer with its arrays still on the host, for questions that need no copy of them."""
        layer = self.on_host
        if not isinstance(layer, Cell):
            raise TypeError(
                f"This Frozen holds {type(layer).__name__}, not a layer, so it cannot be run. "
                "Keep it in a field of a cell and read its .value there."
            )
        return layer

    @property
    def layer(self) -> Cell:
        """`value`, which must be a layer."""
        self._layer()
        return self.value

    @property
    def input_rank(self) -> PyTree:
        return self._layer().input_rank

    def initial_state(self) -> PyTree:
        return self.layer.initial_state()

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        self._layer().check_inputs(xs, real)

    def __call__(self, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
        return call(self.layer, state, x, **extras)


def thawed(tree: PyTree) -> PyTree:
    """`tree` with what each `Frozen` holds in its place."""
    return jax.tree.map(
        lambda node: thawed(node.value) if isinstance(node, Frozen) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Frozen),
    )
