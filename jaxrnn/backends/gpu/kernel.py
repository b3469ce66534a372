"""The kernel's body: the time loop of one part of one group of rows, with the state in registers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal, Var

from jaxrnn.backends.gpu import maths
from jaxrnn.backends.gpu.maths import Tile
from jaxrnn.backends.gpu.placement import Placement
from jaxrnn.backends.gpu.products import GROUP, PART, Multiplier, Scratch, in_registers, stacked, tiles_of
from jaxrnn.backends.gpu.program import ROWS, UNITS, Join, Map, Product, Program, Run, Widths
from jaxrnn.plan.equations import Atom

Tiles = list[Tile]
Values = dict[Var, Tiles]


class Arrays(NamedTuple):
    """What the kernel reads or writes. Tiles are stacked in one array, which is None if there are none."""

    once: Any  # [group, part, tile and unit, row]: the state, and in what is read then the constants
    timed: Any  # [group, part, time, tile and unit, row]: the outputs, or the inputs and then any mask
    products: tuple[Any, ...]  # each one's weights, or its mailbox


def body(placed: Placement, masked: bool, reads: Arrays, writes: Arrays, ones: Any, scratch: Sequence[Scratch]) -> None:
    program, loop = placed.program, placed.program.loop
    mine = jax.lax.axis_index(GROUP), jax.lax.axis_index(PART)
    scratch = [own._replace(chunks=ones) if own.chunks is None else own for own in scratch]
    arguments = zip(program.products, placed.streamed, reads.products, writes.products, scratch, strict=True)
    multipliers = {own[0].result: Multiplier(placed, *own) for own in arguments}
    first, count = _load(reads.once.at[mine]), program.tiles(loop.reads.state)
    constants = _named(program, program.constants, first[count:])

    def time_of(step: Any) -> Any:
        return loop.steps - 1 - step if loop.reverse else step

    def load(step: Any) -> Tiles:
        return [] if reads.timed is None else _load(reads.timed.at[*mine, time_of(step)])

    def store(step: Any, outputs: Tiles) -> None:
        if outputs:
            writes.timed[*mine, time_of(step)] = stacked(outputs)

    def one_step(step: jax.Array, carried: tuple[Tiles, Tiles, Tiles]) -> tuple[Tiles, Tiles, Tiles]:
        state, inputs, outputs_before = carried

        def traffic() -> Tiles:
            store(jnp.maximum(step - 1, 0), outputs_before)
            return load(jnp.minimum(step + 1, loop.steps - 1))

        values = constants | _named(program, (*loop.reads.state, *loop.reads.inputs), [*state, *inputs])
        coming = _evaluate(program, values, multipliers, step, traffic)
        new, outputs = ([tile for atom in atoms for tile in _read(values, atom)] for atoms in loop.writes[:2])
        if masked:
            live = inputs[-1] != 0.0
            new = [jnp.where(live, *pair) for pair in zip(new, state, strict=True)]
            outputs = [jnp.where(live, tile, jnp.zeros_like(tile)) for tile in outputs]
        return [*map(in_registers, new)], coming, [*map(in_registers, outputs)]

    stand_ins = first[:1] * program.tiles(loop.writes.outputs)  # the first step stores them, and the second over them
    last, _, outputs = jax.lax.fori_loop(0, loop.steps, one_step, (first[:count], load(0), stand_ins))
    store(loop.steps - 1, outputs)
    writes.once[mine] = stacked(last)


def _evaluate(
    program: Program,
    values: Values,
    multipliers: Mapping[Var, Multiplier],
    step: jax.Array,
    traffic: Callable[[], Tiles],
) -> Tiles:
    """Adds one step's values to `values`, and returns what `traffic` does.

    That goes to and from global memory. It runs during the first product, because the fence before a product waits
    for every load and store that is under way.
    """
    coming = None if multipliers else traffic()
    for instruction in program.instructions:
        widths = program.widths(instruction.result)
        match instruction:
            case Map(result, function, operands):
                tiles = [_read(values, atom) * (len(widths) if atom.aval.size == 1 else 1) for atom in operands]
                values[result] = [*map(function, *tiles)]
            case Join(result, runs):
                values[result] = [*_joined(program, values, widths, runs)]
            case Product(result, vector):
                sums, loaded = multipliers[result](step, _read(values, vector), traffic if coming is None else list)
                values[result] = [maths.narrowed(tile, result.aval.dtype) for tile in sums]
                coming = loaded if coming is None else coming
    return coming or []


def _joined(program: Program, values: Values, widths: Widths, runs: Sequence[Run]) -> Iterator[Tile]:
    start = 0
    for source, offset, size in runs:
        tiles, count = _read(values, source), _count(widths, start + size) - _count(widths, start)
        yield from tiles * count if source.aval.size == 1 else tiles[_count(program.widths(source), offset) :][:count]
        start += size


def _count(widths: Widths, end: int) -> int:
    """The segments before the cut at `end`."""
    return [0, *itertools.accumulate(widths)].index(end)


def _read(values: Values, atom: Atom) -> Tiles:
    return [jnp.full((UNITS, ROWS), float(atom.val), jnp.float32)] if isinstance(atom, Literal) else values[atom]


def _named(program: Program, variables: Iterable[Var], tiles: Iterable[Tile]) -> Values:
    remaining = iter(tiles)
    return {var: [next(remaining) for _ in program.widths(var)] for var in variables}


def _load(reference: Any) -> Tiles:
    return tiles_of(plgpu.load(reference, layout=plgpu.Layout.WGMMA, optimized=False))
