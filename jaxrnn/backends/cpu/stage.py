"""Building one stage of a program: deciding what is stored, and fusing the stores into few passes."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np

from jaxrnn.backends.cpu import maths, values
from jaxrnn.backends.cpu.program import Access, Buffer, Matmul, Node, Pass, Stage, Store, Unsupported, load, nodes
from jaxrnn.backends.cpu.values import Piece, Value

FEW_PIECES, MOST_PIECES = 8, 64  # each piece is code of its own
DEEPEST = 100  # expressions are walked recursively


class StageBuilder:
    """Work gets a level, one past that of the buffers it reads. Stores of one level and shape share a pass."""

    def __init__(self, temporary: Callable[[int], Buffer]) -> None:
        self.temporary = temporary
        self._levels: dict[Buffer, int] = collections.defaultdict(int)
        self._stores: dict[tuple[int, int, int], list[Store]] = collections.defaultdict(list)
        self._copies: dict[Value, Value] = {}  # the values that are in scratch already
        self._others: list[tuple[int, Pass | Matmul]] = []

    def store(self, value: Value, buffer: Buffer) -> Value:
        """Writes `value` to `buffer`, and returns it as read from there."""
        result = values.stored(Access(buffer), buffer.width)
        if value != result:
            offset = 0
            for piece in value:
                self._write(piece, Store(Access(buffer, offset, 1, piece.inner * (piece.outer > 1)), piece.node))
                offset += piece.size
        if buffer.is_scratch:
            self._copies[value] = result
        return result

    def in_memory(self, value: Value, *, scratch: bool = False) -> Access:
        """Where `value` is, contiguous, once stored if need be."""
        (node, count, lines), *more = value
        is_there = not more and lines == 1 and node.name == "load" and node.attribute.inner == (count > 1)
        if not is_there or (scratch and not node.attribute.buffer.is_scratch):
            ((node, _, _),) = self._copies.get(value) or self.store(value, self.temporary(values.size(value)))
        return node.attribute._replace(inner=1)

    def single(self, value: Value) -> Node:
        """`value` as one flat piece."""
        return value[0].node if len(value) == 1 and values.is_flat(value) else self._reloaded(value)[0].node

    def _reloaded(self, value: Value) -> Value:
        return values.stored(self.in_memory(value), values.size(value))

    def flat(self, value: Value) -> Value:
        return value if values.is_flat(value) else self._reloaded(value)

    def shaped(self, value: Value, outer: int, inner: int) -> Piece:
        if value[0][1:] == (inner, outer):
            return value[0]
        return values.view(self.single(value), 0, inner, 1, outer, inner * (outer > 1))

    def elementwise(self, function: Callable[..., Node], operands: Sequence[Value]) -> Value:
        operands = [self._reloaded(v) if max(piece.node.depth for piece in v) > DEEPEST else v for v in operands]
        grids = [value[0] for value in operands if len(value) == 1 and value[0].outer > 1]
        if grids:
            cuts = [[self.shaped(value, grids[0].outer, grids[0].inner) for value in operands]]
        else:
            cuts = values.aligned([self.flat(value) for value in operands])
        result = tuple(cut[0]._replace(node=function(*(piece.node for piece in cut))) for cut in cuts)
        return result if len(result) <= MOST_PIECES else self._reloaded(result)

    def rearranged(self, value: Value, indices: np.ndarray) -> Value:
        """The elements of `value` at `indices`."""
        indices = indices.ravel()
        if not len(indices):
            return ()
        if np.array_equal(indices, np.arange(values.size(value))):
            return value
        # What is used many times over is computed once.
        is_repeated = len(indices) > values.size(value) > 1
        value = self._reloaded(value) if is_repeated else self.flat(value)
        if few := values.picked(value, indices, 1 if is_repeated else FEW_PIECES):
            return few
        if grid := values.grid(indices):
            return (values.view(self.single(value), *grid),)
        if many := values.picked(value, indices, MOST_PIECES):
            return many
        raise Unsupported("cannot rearrange a value in so irregular a way")

    def reduced(self, function: str, value: Value, outer: int, inner: int, *, over_outer: bool = False) -> Value:
        """Folds `value`, seen as [outer, inner], over one axis."""
        if over_outer:
            piece, result = self.shaped(value, outer, inner), self.temporary(inner)
            store = Store(Access(result), piece.node, function)
            self._others.append((self._level(result, piece.node), Pass(outer, inner, (store,), folds=True)))
            return values.stored(Access(result), inner)
        partials = []
        for piece in self.flat(value) if outer == 1 and len(value) > 1 else [self.shaped(value, outer, inner)]:
            result = self.temporary(outer)
            self._write(piece, Store(Access(result, 0, 0, 1), piece.node, function))
            partials.append(values.stored(Access(result), outer)[0].node)
        while len(partials) > 1:
            partials.append(Node(function, partials.pop(0), partials.pop(0)))
        return (Piece(partials[0], outer),)

    def multiply(self, matmul: Matmul) -> Value:
        self._others.append((self._level(matmul.result, load(matmul.vector)), matmul))
        return values.stored(Access(matmul.result), matmul.result.width)

    def _write(self, piece: Piece, store: Store) -> None:
        self._stores[self._level(store.access.buffer, store.node), piece.outer, piece.inner].append(store)

    def _level(self, written: Buffer, source: Node) -> int:
        read = [self._levels[node.attribute.buffer] for node in nodes([source]) if node.name == "load"]
        level = 1 + max(read, default=0)
        self._levels[written] = max(self._levels[written], level)
        return level

    def finish(self) -> Stage:
        passes = [(level, Pass(outer, inner, tuple(stores))) for (level, outer, inner), stores in self._stores.items()]
        work = [item for _, item in sorted(passes + self._others, key=lambda pair: pair[0])]
        kept: dict[tuple[int, int], dict[Node, Node]] = collections.defaultdict(dict)
        for index, item in enumerate(work):
            if isinstance(item, Pass) and not item.folds:
                alike = [other for other in work[index + 1 :] if isinstance(other, Pass) and other[:2] == item[:2]]
                later = nodes(store.node for other in alike for store in other.stores)
                work[index] = self._without_repeats(item, kept[item.outer, item.inner], later)
        return tuple(work)

    def _without_repeats(self, item: Pass, kept: dict[Node, Node], later: dict[Node, None]) -> Pass:
        """Loads what earlier passes have `kept`, and keeps the costly values that `later` ones need."""
        new: dict[Node, Node] = {}

        def rebuilt(node: Node) -> Node:
            if node not in new:
                new[node] = kept.get(node) or Node(node.name, *map(rebuilt, node.operands), attribute=node.attribute)
            return new[node]

        stores = [store._replace(node=rebuilt(store.node)) for store in item.stores]
        for store in item.stores:
            if (
                store.node.operands
                and not store.node.is_uniform
                and not store.reduction
                and store.access.buffer.is_scratch
            ):
                kept[store.node] = load(store.access)
        for node, replacement in new.items():
            if node.name in maths.COSTLY and node in later and node not in kept and not node.is_uniform:
                access = Access(self.temporary(item.outer * item.inner), 0, 1, item.inner * (item.outer > 1))
                stores.append(Store(access, replacement))
                kept[node] = load(access)
        return item._replace(stores=tuple(stores))
