"""Where a program's parts run, and which of its weights stay in shared memory."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxrnn.backends.gpu.program import ROWS, UNITS, Product, Program, Unsupported

SHARED_BYTES = 226 * 1024  # what a block of an H100 may have, less room for its barriers
BLOCK_REGISTERS = 2**16
THREADS = 128  # in a warpgroup, which is what runs a part
SPARE_REGISTERS = 64  # of a thread, for addresses and a step's temporaries
LARGEST_CLUSTER = 8  # that every Hopper device can schedule


class Parts(enum.Enum):
    """What the parts of the same rows are to each other."""

    APART = "blocks that never meet, since the step has no matmul or sum"
    BLOCK = "the warpgroups of one block"
    CLUSTER = "the blocks of one cluster"


class Placement(NamedTuple):
    program: Program
    parts: Parts
    streamed: tuple[int, ...]  # for each product, how many of a part's chunks are fetched again at every step
    ring: int = 2  # the slots that those take in turn. With two, one is multiplied while the next arrives

    @property
    def warpgroups(self) -> int:
        return self.program.parts if self.parts is Parts.BLOCK else 1

    @property
    def turns(self) -> int:
        """The copies of a vector in shared memory. In a cluster, the two turns are in global memory."""
        return 2 if self.parts is Parts.BLOCK else 1

    def slots(self, product: Product, streamed: int) -> int:
        """The chunks that a part has room for. A sum needs none, as all sums share one matrix of ones."""
        return self.program.chunks(product) - streamed + min(streamed, self.ring) if product.dot else 0


def place(program: Program) -> Placement:
    """One block if it holds everything, as its parts meet soonest; else a cluster. Raises `Unsupported`."""
    for placed in _from_best_to_worst(program):
        if _shared_bytes(placed) <= SHARED_BYTES:
            return placed
    width = max(map(max, program.segments.values()))
    if program.parts > LARGEST_CLUSTER:
        raise Unsupported(f"takes widths up to {LARGEST_CLUSTER * UNITS} around a matmul, and this step has {width}")
    raise Unsupported(f"has too little shared memory for this step's matmuls at width {width} and this precision")


def _from_best_to_worst(program: Program) -> Iterator[Placement]:
    products = program.products
    if not products or program.parts == 1 or _has_registers(program):
        yield Placement(program, Parts.BLOCK if products else Parts.APART, (0,) * len(products))
    for ring in (2, 1) if program.parts <= LARGEST_CLUSTER else ():
        streamed = [0] * len(products)
        yield Placement(program, Parts.CLUSTER, tuple(streamed), ring)
        for index, product in sorted(enumerate(products), key=lambda pair: -_chunk_bytes(program, pair[1])):
            for count in range(ring + 1, program.chunks(product) + 1) if product.dot else ():
                streamed[index] = count
                yield Placement(program, Parts.CLUSTER, tuple(streamed), ring)


def _chunk_bytes(program: Program, product: Product) -> int:
    return math.prod(program.chunk_shape(product)) * np.dtype(product.passes.dtype).itemsize


def _shared_bytes(placed: Placement) -> int:
    program, warpgroups = placed.program, placed.warpgroups
    total = warpgroups * max((_chunk_bytes(program, p) for p in program.products if p.dot is None), default=0)
    for product, streamed in zip(program.products, placed.streamed, strict=True):
        vector = program.chunks(product) * ROWS * program.chunk_shape(product)[1]
        total += placed.turns * vector * np.dtype(product.passes.dtype).itemsize
        total += warpgroups * placed.slots(product, streamed) * _chunk_bytes(program, product)
    return total


def _has_registers(program: Program) -> bool:
    """Whether a block has them for every part's tiles: two steps' inputs, and all else that outlives an operation."""
    reads, writes = program.loop.reads, program.loop.writes
    held = *reads.inputs, *reads.inputs, *reads.state, *program.constants, *writes.outputs
    tiles = program.tiles([*held, *(product.result for product in program.products)])
    return program.parts * (tiles * UNITS * ROWS + THREADS * SPARE_REGISTERS) <= BLOCK_REGISTERS
