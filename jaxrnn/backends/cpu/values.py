"""One row's value during translation: its elements in row-major order, as pieces of expressions.

Nothing is stored until something needs it in memory, so slices, splits and concatenations cost nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrnn.backends.cpu.program import Access, Node, load, nodes


class Piece(NamedTuple):
    """`outer * inner` consecutive elements, of which element `i * inner + j` is `node` at (i, j)."""

    node: Node
    inner: int
    outer: int = 1

    @property
    def size(self) -> int:
        return self.inner * self.outer


Value = tuple[Piece, ...]


def size(value: Value) -> int:
    return sum(piece.size for piece in value)


def stored(access: Access, length: int) -> Value:
    return (Piece(load(access._replace(inner=0) if length == 1 else access), length),)


def is_flat(value: Value) -> bool:
    return all(piece.outer == 1 for piece in value)


def rewritten(root: Node, change: Callable[[Access], Access]) -> Node:
    new: dict[Node, Node] = {}
    for node in nodes([root]):
        attribute = change(node.attribute) if node.name == "load" else node.attribute
        new[node] = Node(node.name, *(new[operand] for operand in node.operands), attribute=attribute)
    return new[root]


def view(node: Node, start: int, count: int, step: int = 1, lines: int = 1, line_step: int = 0) -> Piece:
    """The elements `start + i * line_step + j * step` of a flat piece."""
    step = 0 if count == 1 else step

    def moved(access: Access) -> Access:
        return Access(
            access.buffer, access.offset + start * access.inner, step * access.inner, line_step * access.inner
        )

    return Piece(node if (start, step, lines) == (0, 1, 1) else rewritten(node, moved), count, lines)


def aligned(values: Sequence[Value]) -> list[list[Piece]]:
    """Flat values of one size, cut at the same places: for each cut, a piece of each value."""
    ends = [list(itertools.accumulate(piece.inner for piece in value)) for value in values]
    cuts = []
    for start, stop in itertools.pairwise(sorted({0, *itertools.chain(*ends)})):
        indices = [int(np.searchsorted(bounds, start, side="right")) for bounds in ends]
        found = [(value[index], bounds[index]) for value, bounds, index in zip(values, ends, indices, strict=True)]
        cuts.append([view(piece.node, start - (end - piece.inner), stop - start) for piece, end in found])
    return cuts


def picked(value: Value, indices: np.ndarray, limit: int) -> Value | None:
    """The elements of a flat value at `indices`, if they make at most `limit` evenly spaced runs."""
    ends = np.cumsum([piece.inner for piece in value])
    owners, steps = np.searchsorted(ends, indices, side="right"), np.diff(indices)
    pieces, start = list[Piece](), 0
    while start < len(indices):
        if len(pieces) == limit:
            return None
        step = int(steps[start]) if start < len(steps) else 0
        breaks = np.flatnonzero((steps[start:] != step) | (owners[start + 1 :] != owners[start]))
        count = 1 + int(breaks[0] if len(breaks) else len(steps) - start)
        if count == 2 and step not in (0, 1):  # more likely the jump to the next run than a stride
            count = 1
        piece = value[owners[start]]
        pieces.append(view(piece.node, int(indices[start] - ends[owners[start]]) + piece.inner, count, step))
        start += count
    return tuple(pieces)


def grid(indices: np.ndarray) -> tuple[int, int, int, int, int] | None:
    """The arguments of `view` that give `indices`, if there are any."""
    steps = np.diff(indices)
    count = 1 + int(np.append(np.flatnonzero(steps != steps[0]), len(steps))[0])
    if len(indices) % count:
        return None
    lines = indices.reshape(-1, count)
    line_step = int(lines[-1, 0] - lines[0, 0]) // max(1, len(lines) - 1)
    regular = lines[0] + line_step * np.arange(len(lines))[:, None]
    return (int(indices[0]), count, int(steps[0]), len(lines), line_step) if (lines == regular).all() else None
