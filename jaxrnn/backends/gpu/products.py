"""Inside the kernel: the matmuls and sums, which are where the parts meet.

Each part publishes its tiles of the vector, waits for the others', and multiplies all of them by its own columns
of the weights. Parts wait only within a block or a cluster, which the hardware schedules as a whole.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.backends.gpu import precision
from jaxrnn.backends.gpu.maths import Tile
from jaxrnn.backends.gpu.placement import Parts, Placement
from jaxrnn.backends.gpu.program import ROWS, UNITS, Product

Index = jax.Array
GROUP, PART = "jaxrnn group", "jaxrnn part"  # axes of the launch. An axis of a user's mesh would take a plainer name
SWIZZLE = 128  # bytes


class Scratch(NamedTuple):
    """A product's shared memory, as types or as references."""

    chunks: Any  # [warpgroup, slot, result's units, vector's units]
    vector: Any  # [turn, chunk and row, vector's units]
    loaded: Any  # a barrier for each warpgroup
    refilled: Any  # a barrier for each slot of the stream
    met: Any  # a barrier for each turn


def scratch(placed: Placement) -> tuple[Any, list[Scratch]]:
    """The matrix of ones that sums share, if there are any, and each product's own memory."""
    program = placed.program

    def of(product: Product, streamed: int) -> Scratch:
        (height, depth), dtype = program.chunk_shape(product), product.passes.dtype
        slots = placed.slots(product, streamed)
        return Scratch(
            _for_tensor_cores((placed.warpgroups, slots, height, depth), dtype) if slots else None,
            _for_tensor_cores((placed.turns, program.chunks(product) * ROWS, depth), dtype),
            plgpu.Barrier(num_barriers=placed.warpgroups),
            plgpu.Barrier(num_barriers=placed.ring),
            plgpu.Barrier(num_arrivals=program.parts, num_barriers=2)
            if placed.parts is Parts.BLOCK
            else plgpu.ClusterBarrier(collective_axes=(PART,), num_barriers=2),
        )

    has_sum = any(product.dot is None for product in program.products)
    ones = _for_tensor_cores((placed.warpgroups, 1, UNITS, UNITS), precision.SUM.dtype) if has_sum else None
    return ones, [*map(of, program.products, placed.streamed)]


def _for_tensor_cores(shape: tuple[int, ...], dtype: Any) -> Any:
    tiling = plgpu.TilingTransform((8, SWIZZLE // np.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(SWIZZLE)))


def mailbox(placed: Placement, product: Product, groups: int) -> jax.ShapeDtypeStruct | None:
    """The global memory through which the blocks of each cluster pass the vector."""
    shape = groups, 2, placed.program.chunks(product) * ROWS, placed.program.chunk_shape(product)[1]
    return jax.ShapeDtypeStruct(shape, product.passes.dtype) if placed.parts is Parts.CLUSTER else None


def tiles_of(stack: jax.Array) -> list[Tile]:
    """Even a single tile is sliced, which drops the axes that `shard_map` marked its array with."""
    return [jax.lax.slice(stack, (start, 0), (start + UNITS, ROWS)) for start in range(0, len(stack), UNITS)]


def in_registers(tile: Tile) -> Tile:
    """Spread over the threads as a tensor core leaves it, which a tile that is one number is not."""
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def stacked(tiles: Sequence[Tile]) -> jax.Array:
    return in_registers(jnp.concatenate([*map(in_registers, tiles)]))


class Multiplier:
    """One product, for one part. Making it loads the weights that stay; the first `streamed` chunks do not."""

    def __init__(
        self, placed: Placement, product: Product, streamed: int, weights: Any, mailbox: Any, scratch: Scratch
    ) -> None:
        self.program, self.product, self.streamed, self.scratch = placed.program, product, streamed, scratch
        self.part = jax.lax.axis_index(PART)
        self.mailbox = None if mailbox is None else mailbox.at[jax.lax.axis_index(GROUP)]
        warpgroup = self.part if mailbox is None else 0
        self.slots, self.loaded = scratch.chunks.at[warpgroup], scratch.loaded.at[warpgroup]
        self.chunks, self.ring = self.program.chunks(product), placed.ring
        if product.dot is None:
            self.slots[0] = in_registers(jnp.ones((UNITS, UNITS), precision.SUM.dtype))
            return
        self.weights = weights.at[self.part]

        def load(chunk: Index) -> None:
            plgpu.copy_gmem_to_smem(self.weights.at[chunk], self.kept_slot(chunk), self.loaded)
            plgpu.barrier_wait(self.loaded)

        _each(streamed, self.chunks, load)

    def __call__(self, step: jax.Array, tiles: Sequence[Tile], meanwhile: Callable[[], Any]) -> tuple[list[Tile], Any]:
        """The product, and the result of `meanwhile`, which runs while the tensor cores work."""
        _each(0, min(self.streamed, self.ring), self.refill)
        vector = self.gathered(step & 1, self.without_padding(tiles))
        total = plgpu.ACC((self.program.chunk_shape(self.product)[0], ROWS))
        return pl.run_scoped(functools.partial(self.multiplied, step, vector, meanwhile), total)

    def kept_slot(self, chunk: Index) -> Any:
        return self.slots.at[chunk - self.streamed if self.product.dot else 0]

    def stream_slot(self, chunk: Index) -> tuple[Any, Any]:
        """Where a streamed chunk goes, and the barrier that tells of its arrival."""
        turn = jax.lax.rem(chunk, self.ring)
        return self.slots.at[self.chunks - self.streamed + turn], self.scratch.refilled.at[turn]

    def refill(self, chunk: Index) -> None:
        plgpu.copy_gmem_to_smem(self.weights.at[chunk], *self.stream_slot(chunk))

    def without_padding(self, tiles: Sequence[Tile]) -> jax.Array:
        """The units past a segment's end hold anything, NaN too, so zero weights would not be enough."""
        unit = plgpu.broadcasted_iota(jnp.int32, (UNITS, ROWS), 0, layout=plgpu.Layout.WGMMA) + self.part * UNITS
        tiles = [
            tile if width == UNITS * self.program.parts else jnp.where(unit < width, tile, jnp.zeros_like(tile))
            for tile, width in zip(tiles, self.program.widths(self.product.vector), strict=True)
        ]
        return stacked(tiles) if self.product.dot else functools.reduce(jnp.add, tiles)

    def gathered(self, turn: jax.Array, share: jax.Array) -> Any:
        """Every part's share, in shared memory.

        What others read alternates between two turns. A part can be only one meeting ahead of the slowest, which
        by then has finished with the turn before.
        """
        vector, met = self.scratch.vector.at[turn if self.mailbox is None else 0], self.scratch.met.at[turn]
        height = self.product.passes.terms * ROWS
        for index, term in enumerate(self.product.passes.vector_terms(share)):
            rows = vector.at[pl.ds(self.part * height + index * ROWS, ROWS)]
            rows.transpose((1, 0))[...] = plgpu.layout_cast(in_registers(term), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        if self.program.parts == 1:
            return vector
        if self.mailbox is not None:
            own = pl.ds(self.part * height, height)
            plgpu.copy_smem_to_gmem(vector.at[own], self.mailbox.at[turn, own])
            plgpu.wait_smem_to_gmem(0)
        plgpu.barrier_arrive(met)
        plgpu.barrier_wait(met)
        if self.mailbox is not None:
            plgpu.copy_gmem_to_smem(self.mailbox.at[turn], vector, self.loaded)
            plgpu.barrier_wait(self.loaded)
        return vector

    def multiplied(self, step: jax.Array, vector: Any, meanwhile: Callable[[], Any], total: Any) -> Any:
        # LLVM would work out the address of every operand before the time loop, and they would spill.
        zero = jax.lax.optimization_barrier(step) - step

        def add(chunk: Index, slot: Any) -> None:
            plgpu.wgmma(total, slot, vector.at[pl.ds((chunk + zero) * ROWS, ROWS)].transpose((1, 0)))

        def add_streamed(chunk: Index) -> None:
            slot, refilled = self.stream_slot(chunk)
            plgpu.barrier_wait(refilled)
            add(chunk, slot)
            plgpu.wgmma_wait(0)
            pl.when(chunk + self.ring < self.streamed)(lambda: self.refill(chunk + self.ring))

        # The chunks that stay come while the first refills are on their way.
        _each(0, min(self.streamed, self.ring), add_streamed)
        _each(self.streamed, self.chunks, lambda chunk: add(chunk, self.kept_slot(chunk + zero)))
        done = meanwhile()
        _each(self.ring, self.streamed, add_streamed)
        return tiles_of(total[...]), done


def _each(start: int, stop: int, action: Callable[[Index], None]) -> None:
    if start < stop:
        pl.loop(start, stop)(action)
