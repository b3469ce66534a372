"""Arrays whose types name mesh axes: each device runs its own rows, and so gets the kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax

from jaxrnn.cell import Cell, PyTree
from jaxrnn.core.arguments import Given
from jaxrnn.core.course import Course
from jaxrnn.core.layout import Layout

Walker = Callable[[Cell, PyTree, PyTree, Course], tuple[PyTree, PyTree]]


def run_sharded(
    whole: Callable[[Cell, Given, Walker], Any], layer: Cell, given: Given, layout: Layout, walk: Walker, last: bool
) -> Any:
    """`whole(layer, given, walk)`. On explicit mesh axes, its results are sharded as the batch of the input is."""
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves((layer, given))]
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return whole(layer, given, walk)
    specs = [(*jax.typeof(x).sharding.spec, *[None] * x.ndim)[: len(layout.leading)] for x in jax.tree.leaves(given.xs)]
    leading = next((spec for spec in specs if any(spec)), specs[0])
    batch = leading[layout.time_major :][: len(layout.batch)]
    names = tuple(name for entry in batch if entry for name in (entry if isinstance(entry, tuple) else [entry]))
    shards = math.prod(mesh.shape[name] for name in names)

    def walk_shards(layer: Cell, state: PyTree, xs: PyTree, course: Course) -> tuple[PyTree, PyTree]:
        rows, course = jax.P(names or None), course.replace(batch=course.batch // shards)
        keys = course.keys and course.keys.replace(rows=rows, times=rows, shared=jax.P(), path=jax.P())
        spec = jax.tree.map(lambda _: rows, course.replace(keys=None)).replace(keys=keys)
        mapped = jax.shard_map(
            walk, in_specs=(jax.P(), rows, rows, spec), out_specs=rows, axis_names=set(mesh.explicit_axes)
        )
        return mapped(layer, state, xs, course)

    results = jax.P(*batch), jax.P(*(batch if last else leading))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(lambda both: whole(both[0], both[1], walk_shards), out_sharding=results)(
            (layer, given)
        )
