"""Where values must be cut, so that every slice and join is made of whole segments."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jax.extend.core import Var

from jaxrnn.backends.gpu.program import Instruction, Join, Map, Run, Unsupported, Widths
from jaxrnn.plan.loop import Loop

MOST_SEGMENTS = 16  # of one value. Each takes registers, and a shift by one element would make one for every element


class _Link(NamedTuple):
    """The elements of `target` from `start` on share their units with those of `run`."""

    target: Var
    start: int
    run: Run


def cut(loop: Loop, instructions: Iterable[Instruction], values: Iterable[Var]) -> dict[Var, Widths]:
    """The widths of the segments of each of `values`: the fewest that agree along every link."""
    cuts = {var: {0, var.aval.size} for var in values}
    links = list(_links(loop, instructions))
    for target, start, run in links:
        cuts[target] |= {start, start + run.size}
    links = [link for link in links if link.run.source.aval.size > 1]
    count = 0
    while count != (count := sum(map(len, cuts.values()))):
        for target, start, (source, offset, size) in links:
            cuts[source] |= {at - start + offset for at in cuts[target] if 0 <= at - start <= size}
            cuts[target] |= {at - offset + start for at in cuts[source] if 0 <= at - offset <= size}
        if max(map(len, cuts.values())) > MOST_SEGMENTS + 1:
            raise Unsupported(f"cannot shift or reorder a vector's elements, or cut it into over {MOST_SEGMENTS} parts")
    return {var: tuple(b - a for a, b in itertools.pairwise(sorted(places))) for var, places in cuts.items()}


def _links(loop: Loop, instructions: Iterable[Instruction]) -> Iterator[_Link]:
    pairs = list(zip(loop.reads.state, loop.writes.state, strict=True))
    for instruction in instructions:
        if isinstance(instruction, Map):
            pairs += [(instruction.result, operand) for operand in instruction.operands]
        elif isinstance(instruction, Join):
            starts = itertools.accumulate((run.size for run in instruction.runs), initial=0)
            yield from (_Link(instruction.result, *pair) for pair in zip(starts, instruction.runs, strict=False))
    yield from (_Link(target, 0, Run(source, 0, target.aval.size)) for target, source in pairs)
