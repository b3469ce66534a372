"""Calling the kernel from JAX: laying its operands out as tiles, and its results as arrays."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxrnn.backends.gpu import kernel, products
from jaxrnn.backends.gpu.kernel import Arrays
from jaxrnn.backends.gpu.placement import Parts, Placement
from jaxrnn.backends.gpu.products import GROUP, PART
from jaxrnn.backends.gpu.program import ROWS, UNITS, Product, Program, Widths
from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Operands, Results


def run(placed: Placement, operands: Operands) -> Results:
    program, loop = placed.program, placed.program.loop
    arrays, groups, masked = loop.bound(operands), -(-loop.batch // ROWS), operands.live is not None

    def for_each_row(var: Atom) -> jax.Array:
        return jnp.broadcast_to(arrays[var], (loop.batch, *var.aval.shape))

    once = [(for_each_row(var)[:, None], program.widths(var)) for var in (*loop.reads.state, *program.constants)]
    timed = [(arrays[var], program.widths(var)) for var in loop.reads.inputs] + [(operands.live, (1,))] * masked
    reads = Arrays(
        _as_tiles(once, program.parts)[:, :, 0],
        _as_tiles(timed, program.parts) if timed else None,
        tuple(_as_chunks(program, p, arrays[p.dot.weight]) if p.dot else None for p in program.products),
    )

    def stack_of(atoms: Sequence[Atom], *time: int) -> jax.ShapeDtypeStruct | None:
        shape = groups, program.parts, *time, program.tiles(atoms) * UNITS, ROWS
        return jax.ShapeDtypeStruct(shape, jnp.float32) if atoms else None

    mailboxes = tuple(products.mailbox(placed, product, groups) for product in program.products)
    types = Arrays(stack_of(loop.reads.state), stack_of(loop.writes.outputs, loop.steps), mailboxes)
    writes = _call(placed, masked, reads, types)
    state = (array[:, 0] for array in _from_tiles(program, loop.reads.state, writes.once[:, :, None]))
    return Results(tuple(state), tuple(_from_tiles(program, loop.writes.outputs, writes.timed)))


def _call(placed: Placement, masked: bool, reads: Arrays, types: Arrays) -> Arrays:
    program, groups = placed.program, len(reads.once)
    grids: dict[Parts, dict[str, Any]] = {
        Parts.APART: {"grid": (program.parts, groups), "grid_names": (PART, GROUP)},  # only the last may be long
        Parts.BLOCK: {"num_threads": program.parts, "thread_name": PART},
        Parts.CLUSTER: {"cluster": (program.parts,), "cluster_names": (PART,)},
    }
    grid: dict[str, Any] = {"grid": (groups,), "grid_names": (GROUP,), **grids[placed.parts]}
    scratch = products.scratch(placed)
    structure = jax.tree.structure((reads, types))

    def jaxrnn_loop(*references: Any) -> None:
        count = len(jax.tree.leaves((reads, types)))
        kernel.body(placed, masked, *jax.tree.unflatten(structure, references[:count]), *references[count:])

    # Every layout is stated, so the default semantics would spend half the compile time inferring them for nothing.
    options = plgpu.CompilerParams(reduction_scratch_bytes=0, lowering_semantics=plgpu.LoweringSemantics.Lane)
    call = plgpu.kernel(
        jaxrnn_loop, out_type=jax.tree.leaves(types), scratch_types=scratch, compiler_params=options, **grid
    )
    with jax.enable_x64(False):  # indices must have 32 bits
        return jax.tree.unflatten(jax.tree.structure(types), call(*jax.tree.leaves(reads)))


def _by_part(array: jax.Array, widths: Widths, parts: int) -> jax.Array:
    """[..., element] as [..., segment, part, unit], padded with zeros."""
    padded = [
        jnp.pad(array[..., end - width : end], [(0, 0)] * (array.ndim - 1) + [(0, parts * UNITS - width)])
        for width, end in zip(widths, itertools.accumulate(widths), strict=True)
    ]
    return jnp.stack(padded, -2).reshape(*array.shape[:-1], len(widths), parts, UNITS)


def _as_tiles(values: Sequence[tuple[jax.Array, Widths]], parts: int) -> jax.Array:
    """Arrays of [batch, time, ...] as one of [group, part, time, tile and unit, row]."""
    stacks = []
    for array, widths in values:
        flat = array.reshape(*array.shape[:2], -1).astype(jnp.float32)
        if widths == (1,):
            flat, widths = jnp.repeat(flat, parts * UNITS, 2), (parts * UNITS,)
        stacks.append(_by_part(flat, widths, parts))
    stack = jnp.concatenate(stacks, 2)
    stack = jnp.pad(stack, [(0, -len(stack) % ROWS)] + [(0, 0)] * 4)
    return jax.lax.collapse(jnp.einsum("grtspu->gptsur", stack.reshape(-1, ROWS, *stack.shape[1:])), 3, 5)


def _from_tiles(program: Program, atoms: Sequence[Atom], stack: jax.Array) -> Iterator[jax.Array]:
    """The inverse of `_as_tiles`."""
    tile = itertools.count()
    for atom in atoms:
        segments = []
        for width in program.widths(atom):
            tiles = jax.lax.slice_in_dim(stack, start := next(tile) * UNITS, start + UNITS, axis=3)
            rows = jnp.einsum("gptur->grtpu", tiles).reshape(-1, stack.shape[2], program.parts * UNITS)
            segments.append(rows[: program.loop.batch, :, :width])
        flat = jnp.concatenate(segments, 2)
        yield flat.reshape(*flat.shape[:2], *atom.aval.shape).astype(atom.aval.dtype)


def _as_chunks(program: Program, product: Product, weight: jax.Array) -> jax.Array:
    """[part, chunk, the result's units, the vector's units]."""
    assert product.dot is not None
    axes, parts = product.dot.contracted, program.parts
    matrix = jnp.moveaxis(weight, axes, range(len(axes))).reshape(product.dot.depth, -1).astype(jnp.float32)
    columns = _by_part(jnp.stack(product.passes.weight_terms(matrix)), program.widths(product.result), parts)
    blocks = _by_part(jnp.moveaxis(columns, 1, -1), program.widths(product.vector), parts)
    # A term; the result's segment, part and unit; the vector's segment, part and unit.
    return jnp.einsum("tspuSPU->pPtsuSU", blocks).reshape(parts, -1, *program.chunk_shape(product))
