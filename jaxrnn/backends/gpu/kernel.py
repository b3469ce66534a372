"""The kernel's body: the time loop of one part of one group of rows, with the state in registers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal, Var

from jaxrnn.backends.gpu import maths
from jaxrnn.backends.gpu.maths import Tile
from jaxrnn.backends.gpu.placement import Placement
from jaxrnn.backends.gpu.products import Multiplier, Scratch, tiles_of
from jaxrnn.backends.gpu.program import ROWS, UNITS, Join, Map, Product, Program, Run
from jaxrnn.plan.equations import Atom

Values = dict[Var, list[Tile]]


class Arrays(NamedTuple):
    """What the kernel reads or writes. Tiles are stacked in one array, which is None if there are none."""

    once: Any  # [group, part, tile and unit, row]: the state, and in what is read then the constants
    timed: Any  # [group, part, time, tile and unit, row]: the outputs, or the inputs and then any mask
    products: tuple[Any, ...]  # each one's weights, or its mailbox


def body(placed: Placement, masked: bool, reads: Arrays, writes: Arrays, ones: Any, scratch: Sequence[Scratch]) -> None:
    program, loop = placed.program, placed.program.loop
    mine = jax.lax.axis_index("group"), jax.lax.axis_index("part")
    scratch = [own._replace(chunks=ones) if own.chunks is None else own for own in scratch]
    arguments = zip(program.products, placed.streamed, reads.products, writes.products, scratch, strict=True)
    multipliers = {own[0].result: Multiplier(placed, *own) for own in arguments}
    first, count = _load(reads.once.at[mine]), program.tiles(loop.reads.state)
    constants = _named(program, program.constants, first[count:])

    def time_of(step: Any) -> Any:
        return loop.steps - 1 - step if loop.reverse else step

    def inputs_of(step: Any) -> list[Tile]:
        return [] if reads.timed is None else _load(reads.timed.at[*mine, time_of(step)])

    def one_step(step: jax.Array, carried: tuple[list[Tile], list[Tile]]) -> tuple[list[Tile], list[Tile]]:
        state, inputs = carried
        coming = inputs_of(jnp.minimum(step + 1, loop.steps - 1))  # on its way while this step runs
        values = constants | _named(program, (*loop.reads.state, *loop.reads.inputs), [*state, *inputs])
        _evaluate(program, values, multipliers, step)
        new, outputs = ([tile for atom in atoms for tile in _read(values, atom)] for atoms in loop.writes[:2])
        if masked:
            live = inputs[-1] != 0.0
            new = [jnp.where(live, *pair) for pair in zip(new, state, strict=True)]
            outputs = [jnp.where(live, tile, jnp.zeros_like(tile)) for tile in outputs]
        if outputs:
            writes.timed[*mine, time_of(step)] = _stacked(outputs)
        return [*map(_in_registers, new)], coming

    last, _ = jax.lax.fori_loop(0, loop.steps, one_step, (first[:count], inputs_of(0)))
    writes.once[mine] = _stacked(last)


def _evaluate(program: Program, values: Values, multipliers: Mapping[Var, Multiplier], step: jax.Array) -> None:
    def repeated(atom: Atom, count: int) -> list[Tile]:
        return _read(values, atom) * (count if atom.aval.size == 1 else 1)

    for instruction in program.instructions:
        widths = program.widths(instruction.result)
        match instruction:
            case Map(result, function, operands):
                values[result] = [*map(function, *(repeated(atom, len(widths)) for atom in operands))]
            case Join(result, runs):
                starts = itertools.accumulate((run.size for run in runs), initial=0)
                values[result] = [
                    tile
                    for start, run in zip(starts, runs, strict=False)
                    for tile in _tiles_of_run(
                        program, values, run, _count(widths, start + run.size) - _count(widths, start)
                    )
                ]
            case Product(result, vector):
                tiles = multipliers[result](step, _read(values, vector))
                values[result] = [maths.narrowed(tile, result.aval.dtype) for tile in tiles]


def _tiles_of_run(program: Program, values: Values, run: Run, count: int) -> list[Tile]:
    tiles = _read(values, run.source)
    return (
        tiles * count if run.source.aval.size == 1 else tiles[_count(program.widths(run.source), run.offset) :][:count]
    )


def _count(widths: Sequence[int], end: int) -> int:
    """The segments before the cut at `end`."""
    return [0, *itertools.accumulate(widths)].index(end)


def _read(values: Values, atom: Atom) -> list[Tile]:
    return [jnp.full((UNITS, ROWS), float(atom.val), jnp.float32)] if isinstance(atom, Literal) else values[atom]


def _named(program: Program, variables: Iterable[Var], tiles: Iterable[Tile]) -> Values:
    remaining = iter(tiles)
    return {var: [next(remaining) for _ in program.widths(var)] for var in variables}


def _in_registers(tile: Tile) -> Tile:
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def _load(reference: Any) -> list[Tile]:
    return tiles_of(plgpu.load(reference, layout=plgpu.Layout.WGMMA, optimized=False))


def _stacked(tiles: Sequence[Tile]) -> jax.Array:
    return _in_registers(jnp.concatenate([*map(_in_registers, tiles)]))
