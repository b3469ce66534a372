"""Calling a kernel from JAX: packing its operands, ordering the rows, and unpacking its results."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.backends.cpu import division, engine, kernel, matmul, schedule, target, threads, translate
from jaxrnn.backends.cpu.program import Matmul, Place, Program, Unsupported, Weight
from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Levels, Loop, Operands, Results, to_all_levels

INLINED_VECTORS = 128  # a recurrent matmul this small costs less than the call that would do it
INLINED_ROWS = 3


def run(loop: Loop, levels: Levels, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """The flat results of `loop`, mapped over `levels`."""

    # These come outermost, where XLA cancels them against the caller's own exchange of the axes.
    def in_memory_order(array: jax.Array, atom: Atom) -> jax.Array:
        return array.swapaxes(-2 - atom.aval.ndim, -1 - atom.aval.ndim) if loop.time_major else array

    operands, sizes = loop.operands(arrays), [size for size, _ in reversed(levels)]
    operands = operands._replace(inputs=tuple(map(in_memory_order, operands.inputs, loop.reads.inputs)))
    grouped = loop.operands(_grouped(array, levels, index) for index, array in enumerate(operands.flat()))
    like = loop.writes._replace(state=loop.reads.state)
    results = loop.results(
        array.reshape(*sizes, *array.shape[1:]).astype(atom.aval.dtype)
        for array, atom in zip(_call(loop, grouped, math.prod(sizes)).flat(), like.flat(), strict=True)
    )
    return results._replace(outputs=tuple(map(in_memory_order, results.outputs, like.outputs))).flat()


def _call(loop: Loop, operands: Operands, groups: int) -> Results:
    """Every array leads with an axis of groups, and those with a time axis are in the order of memory."""
    processor, program = target.host(), translate.translate(loop)
    lanes, dtype = processor.lanes(program.itemsize), np.dtype(f"float{8 * program.itemsize}")
    shares = division.divide(program, lanes, groups, loop.batch, loop.steps, target.cores())
    if shares.rows <= INLINED_ROWS:
        program = _inlined(loop, program, INLINED_VECTORS * lanes)

    weights, rows, state, inputs, live = operands
    if live is not None:
        # A NumPy boolean may be any byte. If one were counted but not read as live, its row would leave the array.
        live = jnp.where(live, np.int8(1), np.int8(0))
    timed, strides = (
        ((loop.steps, loop.batch), (1, loop.batch)) if loop.time_major else ((loop.batch, loop.steps), (loop.steps, 1))
    )
    sizes = dict(shares._asdict(), groups=groups, steps=loop.steps, row_stride=strides[0], time_stride=strides[1])
    sizes |= {"reverse": loop.reverse, "masked": live is not None}
    arguments = [
        np.array([[sizes[name] for name in threads.SIZES]], np.int32),
        np.ones((1, 1), np.int8) if live is None else live,
        *_row_order(live, loop, shares),
        *(array.astype(dtype) for array in (*rows, *state, *inputs)),
        *(_prepared(weights[weight.source].astype(dtype), weight, lanes) for weight in program.weights),
    ]
    shapes = [
        *((groups, loop.batch, *var.aval.shape) for var in loop.reads.state),
        # Flat, and with no axis for a single group: XLA copies a result to move an axis of size 1.
        *((groups, loop.batch * loop.steps * atom.aval.size)[groups == 1 :] for atom in loop.writes.outputs),
        *((groups * shares.parts, *kernel.total_shape(total, lanes)) for total in program.totals),
    ]
    types = [*(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes), *_scratch(program, shares, dtype)]
    results = loop.results(jax.ffi.ffi_call(engine.register(program, processor), types)(*arguments))
    totals = (
        _unpacked(_summed(array, shares.parts), total.right.width).reshape(groups, *atom.aval.shape)
        for array, total, atom in zip(results.totals, program.totals, loop.writes.totals, strict=True)
    )
    outputs = (
        a.reshape(groups, *timed, *atom.aval.shape)
        for a, atom in zip(results.outputs, loop.writes.outputs, strict=True)
    )
    return Results(results.state, tuple(outputs), tuple(totals))


def _inlined(loop: Loop, program: Program, limit: int) -> Program:
    """`program` with its recurrent matmuls of up to `limit` weights written out, unless that is too much code."""
    if any(isinstance(item, Matmul) and item.weight.width <= limit for item in program.during):
        with contextlib.suppress(Unsupported):
            return translate.translate(loop, limit)
    return program


def _scratch(program: Program, shares: division.Division, dtype: np.dtype) -> list[jax.ShapeDtypeStruct]:
    """Each worker's floats and its schedule. They are results, so that XLA owns and reuses the memory."""
    floats = shares.rows * program.scratch_width(Place.STATE, Place.ROUND)
    floats += shares.capacity * program.scratch_width(Place.CHUNK)
    integers = 2 * schedule.table_size(shares.rows, shares.capacity)
    gap = target.LINE  # elements, to keep workers out of each other's cache lines
    return [
        jax.ShapeDtypeStruct((shares.workers, size + gap), kind)
        for size, kind in ((floats, dtype), (integers, np.int32))
    ]


def _summed(array: jax.Array, parts: int) -> jax.Array:
    """The sum of each group's `parts`, written out, since XLA's reduction over a leading axis is many times slower."""
    return functools.reduce(jnp.add, (jax.lax.slice_in_dim(array, part, None, parts) for part in range(parts)))


def _grouped(array: jax.Array, levels: Levels, index: int) -> jax.Array:
    """Operand `index` with one leading axis: of all groups, or of size 1 if they share it."""
    if all(axes[index] is None for _, axes in levels):
        return array[None]
    return jax.lax.collapse(to_all_levels(array, levels, index), 0, len(levels))


def _row_order(live: jax.Array | None, loop: Loop, shares: division.Division) -> Sequence[Any]:
    """Each task's rows and their numbers of live steps: longest first, and dealt so that tasks take equally long."""
    spare = shares.parts * shares.blocks * shares.rows - loop.batch
    if live is None:
        numbers = np.arange(loop.batch + spare, dtype=np.int32)[None]
        return numbers, np.where(numbers < loop.batch, loop.steps, -1).astype(np.int32)
    counts = jnp.pad(live.sum(2, dtype=jnp.int32), ((0, 0), (0, spare)), constant_values=-1)
    negated, order = jax.lax.sort_key_val(-counts, jax.lax.broadcasted_iota(jnp.int32, counts.shape, 1))
    return [array.reshape(len(array), -1, shares.parts).swapaxes(1, 2) for array in (order, -negated)]


def _prepared(array: jax.Array, weight: Weight, lanes: int) -> jax.Array:
    if weight.contracted is None:
        return array
    axes = [axis + 1 for axis in weight.contracted]
    depth, panel = math.prod(array.shape[axis] for axis in axes), matmul.PANEL * lanes
    matrix = jnp.moveaxis(array, axes, range(1, len(axes) + 1)).reshape(len(array), depth, -1)
    if not weight.packed:
        return matrix
    matrix = jnp.pad(matrix, ((0, 0), (0, 0), (0, -matrix.shape[2] % panel)))
    return matrix.reshape(len(array), depth, -1, panel).swapaxes(1, 2)


def _unpacked(panels: jax.Array, width: int) -> jax.Array:
    return jax.lax.collapse(panels.swapaxes(1, 2), 2)[..., :width]
