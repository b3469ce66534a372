"""What a kernel does, in between a loop's equations and LLVM IR: passes and matmuls over buffers."""

from __future__ import annotations

import dataclasses
import enum
import threading
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from jaxrnn.backends.cpu.target import LINE


class Unsupported(Exception):
    """Something in the step that a kernel cannot do. The message follows the words "the kernel"."""


class Place(enum.Enum):
    """Where a buffer is, and so what indexes its rows."""

    WEIGHT = "one row, in an array"
    ROW = "by place in the batch, in an array"
    TIMED = "by place in batch and time, in an array"
    STATE = "by row of the round, in scratch"
    NEXT = "the state being written; it changes places with the state after each round"
    ROUND = "by row of the round, in scratch that lasts one round"
    CHUNK = "by slot of the chunk, in scratch"


@dataclasses.dataclass(frozen=True)
class Buffer:
    place: Place
    index: int  # among the call's arrays, the states, or the temporaries
    width: int

    @property
    def is_scratch(self) -> bool:
        return self.place not in (Place.WEIGHT, Place.ROW, Place.TIMED)

    def pitch(self, itemsize: int) -> int:
        """Elements from row to row. In scratch it is an odd number of cache lines, so that rows use all cache sets."""
        line = LINE // itemsize
        return (-(-self.width // line) | 1) * line if self.is_scratch else self.width

    def __repr__(self) -> str:
        return f"{self.place.name.lower()}{self.index}:{self.width}"


class Access(NamedTuple):
    """Element (i, j) is `buffer[offset + i * outer + j * inner]`."""

    buffer: Buffer
    offset: int = 0
    inner: int = 1
    outer: int = 0

    def __repr__(self) -> str:
        return f"{self.buffer}[{self.offset} + {self.outer} i + {self.inner} j]"


class Node:
    """An elementwise expression. Equal expressions are one object, which finds common subexpressions.

    `name` is "load" with an `Access`, "constant" with a float in hexadecimal, or one of `maths.FUNCTIONS`.
    """

    _all: ClassVar[weakref.WeakValueDictionary[Any, Node]] = weakref.WeakValueDictionary()
    _lock: ClassVar[threading.Lock] = threading.Lock()  # so that a program does not depend on threads' timing
    name: str
    operands: tuple[Node, ...]
    attribute: Any
    depth: int
    is_uniform: bool  # the same for every j

    def __new__(cls, name: str, *operands: Node, attribute: Any = None) -> Node:
        node = super().__new__(cls)
        node.name, node.operands, node.attribute = name, operands, attribute
        node.depth = 1 + max((operand.depth for operand in operands), default=0)
        node.is_uniform = attribute.inner == 0 if name == "load" else all(operand.is_uniform for operand in operands)
        with cls._lock:
            return cls._all.setdefault((name, operands, attribute), node)


def load(access: Access) -> Node:
    return Node("load", attribute=access)


def constant(value: Any) -> Node:
    return Node("constant", attribute=float(value).hex())


def nodes(roots: Iterable[Node]) -> dict[Node, None]:
    """Every node under `roots`, each after its operands."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return found


class Store(NamedTuple):
    """Writes `node`, or with `reduction` its fold by that function over j."""

    access: Access
    node: Node
    reduction: str | None = None


class Pass(NamedTuple):
    """One fused loop over i < outer and j < inner for each row. With `folds`, its one store is folded over i."""

    outer: int
    inner: int
    stores: tuple[Store, ...]
    folds: bool = False

    def __repr__(self) -> str:
        numbers = {node: index for index, node in enumerate(nodes(store.node for store in self.stores))}
        lines = [f"for i < {self.outer}, j < {self.inner}{', folding over i' * self.folds}:"]
        for node, number in numbers.items():
            parts = [f"%{numbers[operand]}" for operand in node.operands] + [str(node.attribute)] * (
                node.attribute is not None
            )
            lines.append(f"%{number} = {node.name} {' '.join(parts)}")
        lines += [f"{store.access} = {store.reduction or ''}(%{numbers[store.node]})" for store in self.stores]
        return "\n    ".join(lines)


class Matmul(NamedTuple):
    """result = vector @ weight for each row, with the weight packed in panels."""

    result: Buffer
    vector: Access
    weight: Buffer
    depth: int


class Total(NamedTuple):
    """The call's array number `array` gains the outer product of `left`, or of 1, with `right`, for each slot."""

    array: int
    left: Buffer | None
    right: Buffer


class Weight(NamedTuple):
    """How the loop's weight `source` is passed: as it is, or as a matrix [contracted axes, others]."""

    source: int
    contracted: tuple[int, ...] | None = None
    packed: bool = False


Stage = tuple[Pass | Matmul, ...]


class Program(NamedTuple):
    """A call takes `FIXED_OPERANDS`, rows, states, inputs, `weights`; it returns states, outputs, totals, scratch."""

    itemsize: int
    weights: tuple[Weight, ...]
    states: tuple[tuple[Buffer, Buffer, Buffer], ...]  # each state's operand, its scratch and its result
    outputs: tuple[Buffer, ...]
    temporaries: tuple[Buffer, ...]
    before: Stage
    during: Stage
    after: Stage
    totals: tuple[Total, ...]
    scratch_index: int

    def size(self) -> int:
        """The nodes of all passes, which is what the time to compile follows."""
        passes = [item for item in (*self.before, *self.during, *self.after) if isinstance(item, Pass)]
        return sum(len(nodes(store.node for store in item.stores)) for item in passes)

    def scratch_width(self, *places: Place) -> int:
        """Elements of scratch for each row of a round, or for each slot of a chunk."""
        states = [state for _, state, _ in self.states] * 2
        return sum(buffer.pitch(self.itemsize) for buffer in (*states, *self.temporaries) if buffer.place in places)

    def __repr__(self) -> str:
        stages = {"before": self.before, "during": self.during, "after": self.after, "totals": self.totals}
        lines = [f"float{8 * self.itemsize}, arrays up to {self.scratch_index}"]
        lines += [f"{name}: {getattr(self, name)}" for name in ("weights", "states", "outputs", "temporaries")]
        return "\n".join(lines + ["\n  ".join([f"{name}:", *map(repr, stage)]) for name, stage in stages.items()])


FIXED_OPERANDS = SIZES, LIVE, ORDER, COUNTS = range(4)
