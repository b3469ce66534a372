"""The code for one row of a pass: vector loads, elementwise functions, stores and folds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from jaxrnn.backends.cpu import maths
from jaxrnn.backends.cpu.builder import INT32, Code, Pointer, Value
from jaxrnn.backends.cpu.program import Access, Buffer, Node, Pass, nodes

IDENTITIES = {"add": -0.0, "mul": 1.0, "max": -math.inf, "min": math.inf}


def emit(code: Code, item: Pass, row_of: Callable[[Buffer], Pointer], real: ir.Type, lanes: int) -> None:
    _Emitter(code, item, row_of, real, lanes).emit()


def _width(inner: int, lanes: int, functions: list[str]) -> int:
    """The columns to take at once. Several vectors overlap their long chains of dependent operations."""
    chains = sum(name in maths.COSTLY for name in functions)
    most = 1 if any(name in maths.LIBM for name in functions) else 4 if chains in (1, 2) else 2
    widths = [count * lanes for count in (1, 2, 4) if count <= most and count * lanes <= inner]
    return min(widths, key=lambda width: -(-inner // width) * (width + lanes), default=inner)


class _Emitter:
    def __init__(self, code: Code, item: Pass, row_of: Callable[[Buffer], Pointer], real: ir.Type, lanes: int) -> None:
        self.code, self.item = code, item
        self.nodes = nodes(store.node for store in item.stores)
        self.lanes = _width(item.inner, lanes, [node.name for node in self.nodes])
        self.kind = ir.VectorType(real, self.lanes)
        accesses = [node.attribute for node in self.nodes if node.name == "load"] + [s.access for s in item.stores]
        self.rows = {buffer: row_of(buffer) for buffer in dict.fromkeys(access.buffer for access in accesses)}

    def emit(self) -> None:
        if self.item.folds:
            self.fold_over_outer()
            return
        code, stores = self.code, self.item.stores
        with code.loop(self.item.outer) as i:
            uniform = nodes(node for node in self.nodes if node.is_uniform and node.operands)
            hoisted = self.evaluate(uniform, {}, i, 0)
            folds = {s: code.variable(code.value(IDENTITIES[s.reduction], self.kind)) for s in stores if s.reduction}
            with self.columns() as (j, repeated):
                known = self.evaluate(self.nodes, hoisted, i, j)
                for store in stores:
                    if not store.reduction:
                        self.at(store.access, i, j).store(known[store.node])
                        continue
                    fresh = self.without_first(repeated, known[store.node], IDENTITIES[store.reduction])
                    folds[store].value = maths.FUNCTIONS[store.reduction](folds[store].value, fresh)
            for store, fold in folds.items():
                self.at(store.access, i, 0)[0] = self.across(maths.FUNCTIONS[str(store.reduction)], fold.value)

    def fold_over_outer(self) -> None:
        ((access, node, reduction),) = self.item.stores
        with self.columns() as (j, _):
            total = self.code.variable(self.code.value(IDENTITIES[str(reduction)], self.kind))
            with self.code.loop(self.item.outer) as i:
                total.value = maths.FUNCTIONS[str(reduction)](total.value, self.evaluate(self.nodes, {}, i, j)[node])
            self.at(access, 0, j).store(total.value)

    @contextmanager
    def columns(self) -> Iterator[tuple[Any, Any]]:
        """Each vector's first column, and its lanes that repeat: the last vector steps back rather than run over."""
        inner = self.item.inner
        with self.code.loop(inner, step=self.lanes) as start:
            if inner % self.lanes == 0:
                yield start, None
            else:
                j = start.at_most(inner - self.lanes)
                yield j, start - j

    def without_first(self, count: Value | None, vector: Value, identity: float) -> Value:
        if count is None:
            return vector
        numbers = self.code.value(ir.VectorType(INT32, self.lanes)(list(range(self.lanes))))
        return (numbers < count.cast("trunc", INT32).splat(self.lanes)).choose(identity, vector)

    def across(self, function: Callable[[Value, Value], Value], vector: Value) -> Value:
        """Folds the lanes pairwise, a half onto the other."""
        lanes = [vector.lane(index) for index in range(self.lanes)]
        while (half := len(lanes) // 2) > 0:
            folded = function(self.code.vector(lanes[:half]), self.code.vector(lanes[half : 2 * half]))
            lanes = [folded.lane(index) for index in range(half)] + lanes[2 * half :]
        return lanes[0]

    def at(self, access: Access, i: Any, j: Any) -> Pointer:
        pointer = self.rows[access.buffer] + access.offset
        for index, stride in (i, access.outer), (j, access.inner):
            pointer += 0 if stride == 0 else index if stride == 1 else index * stride
        return pointer

    def evaluate(self, wanted: dict[Node, None], known: dict[Node, Value], i: Any, j: Any) -> dict[Node, Value]:
        known = dict(known)
        for node in wanted:
            if node in known:
                continue
            if node.name == "constant":
                known[node] = self.code.value(float.fromhex(node.attribute), self.kind)
            elif node.name == "load":
                known[node] = self.read(self.at(node.attribute, i, j), node.attribute.inner)
            else:
                attributes = [] if node.attribute is None else [node.attribute]
                known[node] = maths.FUNCTIONS[node.name](*(known[operand] for operand in node.operands), *attributes)
        return known

    def read(self, pointer: Pointer, stride: int) -> Value:
        if stride == 0:
            return pointer[0].splat(self.lanes)
        if stride == 1:
            return pointer.load(self.lanes)
        return self.code.vector([pointer[lane * stride] for lane in range(self.lanes)])
