"""Data parallelism: every device has the whole model and a share of each batch's rows.

Each function also takes `mesh=None`, for one device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrnn.cell import PyTree


def copied(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """`tree` on every device. JAX checks that all processes have the same values."""
    if mesh is None:
        return tree
    whole = NamedSharding(mesh, PartitionSpec())

    def place(leaf: jax.Array) -> jax.Array:
        return jax.device_put(leaf if leaf.sharding.device_set == whole.device_set else np.asarray(leaf), whole)

    return jax.tree.map(lambda leaf: leaf if leaf.sharding == whole else _on_data(place, leaf), tree)


def split(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """The rows of `tree` shared out. Tensors of other libraries become arrays."""

    def place(leaf: Any) -> Any:
        if mesh is None:
            return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        sharding = NamedSharding(mesh, _spec(leaf, mesh))
        if isinstance(leaf, jax.Array) and leaf.sharding.device_set == sharding.device_set:
            return jax.device_put(leaf, sharding)
        return jax.make_array_from_callback(np.shape(leaf), sharding, np.asarray(leaf).__getitem__)

    return jax.tree.map(place, tree)


def gathered(tree: PyTree, mesh: Mesh | None) -> PyTree:
    """`tree` as ordinary arrays of this process."""
    if mesh is None:
        return tree
    return jax.tree.map(lambda leaf: _on_data(lambda data: jnp.asarray(np.asarray(data)), leaf), copied(tree, mesh))


def averaged(
    function: Callable[..., Any], mesh: Mesh | None, model: PyTree, key: Any, batch: PyTree, state: PyTree
) -> tuple[PyTree, jax.Array, PyTree]:
    """Runs `function(model, key, batch, state) -> (means, count, state)` on each shard, and weights by the counts."""
    if mesh is None:
        return function(model, key, batch, state)
    if len({leaf.shape[0] for leaf in jax.tree.leaves((batch, state)) if leaf.ndim}) != 1:
        raise ValueError(
            "With a mesh, all arrays of a batch and of the state must lead with the same batch axis, but their "
            f"shapes are {jax.tree.map(jnp.shape, (batch, state))}."
        )
    specs = jax.tree.map(lambda leaf: _spec(leaf, mesh), (batch, state))
    axes, whole = mesh.axis_names, PartitionSpec()
    is_split = any(spec != whole for spec in jax.tree.leaves(specs))

    def on_shard(model: PyTree, key: Any, batch: PyTree, state: PyTree) -> tuple[PyTree, jax.Array, PyTree]:
        key = None if key is None else jax.random.fold_in(key, jax.lax.axis_index(axes))
        means, count, state = function(model, key, batch, state)
        total = jax.lax.psum(count, axes)
        # Selecting keeps out the 0 / 0 of a shard that holds only padding.
        shares = jax.tree.map(lambda mean: jnp.where(count > 0, mean * (count / total).astype(mean.dtype), 0), means)
        return jax.lax.psum(shares, axes), total, state

    # Without the check of varying axes, gradients stay local until they are weighted, and any loss traces as it is.
    return jax.shard_map(
        on_shard if is_split else function,
        mesh=mesh,
        in_specs=(whole, whole, *specs),
        out_specs=(whole, whole, PartitionSpec(axes) if is_split else whole),
        check_vma=False,
    )(model, key, batch, state)


def _spec(leaf: Any, mesh: Mesh) -> PartitionSpec:
    """Rows that do not divide evenly, such as an epoch's last few, go whole to every device."""
    divides = np.ndim(leaf) and len(leaf) % mesh.size == 0
    return PartitionSpec(mesh.axis_names) if divides else PartitionSpec()


def _on_data(move: Callable[[jax.Array], jax.Array], leaf: jax.Array) -> jax.Array:
    """`move(leaf)`, even for a random key, which NumPy cannot hold."""
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(move(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
    return move(leaf)
