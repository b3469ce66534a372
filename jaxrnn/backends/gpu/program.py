"""What the kernel does at each step, in terms of tiles.

A value of one row is cut into segments, such as an LSTM's four gates. A part of the kernel owns `UNITS` adjacent
elements of every segment, for `ROWS` rows: one tile of each. So elementwise work needs no other part, and only
a matmul or a sum does. A value with one element is repeated in all units of all parts. Every tile is float32.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jaxrnn.plan.dots import WeightDot
from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Loop

# A tensor core's product has 64 rows and at least 8 columns. With units as its rows, a small batch wastes little.
UNITS, ROWS = 64, 8

Widths = tuple[int, ...]


class Unsupported(Exception):
    """Says why the kernel cannot run a loop."""

    def __str__(self) -> str:
        return f"the GPU kernel {self.args[0]}"


class Passes(NamedTuple):
    """A matmul as a sum of products that tensor cores can do: each factor's terms, in pairs."""

    dtype: Any
    terms: int
    weight_terms: Callable[[jax.Array], tuple[jax.Array, ...]]
    vector_terms: Callable[[jax.Array], tuple[jax.Array, ...]]


class Map(NamedTuple):
    """Applies `function` to the operands, tile by tile."""

    result: Var
    function: Callable[..., jax.Array]
    operands: tuple[Atom, ...]


class Run(NamedTuple):
    """`size` elements of `source` from `offset` on, or as many copies of a source that has one element."""

    source: Atom
    offset: int
    size: int


class Join(NamedTuple):
    """Lays runs end to end, which only renames tiles."""

    result: Var
    runs: tuple[Run, ...]


class Product(NamedTuple):
    """A vector times a weight matrix; or, with no `dot`, times ones, which leaves its sum in every unit."""

    result: Var
    vector: Atom
    passes: Passes
    dot: WeightDot | None = None


Instruction = Map | Join | Product


@dataclasses.dataclass(frozen=True)
class Program:
    loop: Loop
    instructions: tuple[Instruction, ...]
    constants: tuple[Var, ...]  # the rows' values, and the weights that are read other than by a matmul
    segments: dict[Var, Widths]

    @property
    def products(self) -> list[Product]:
        return [instruction for instruction in self.instructions if isinstance(instruction, Product)]

    @property
    def parts(self) -> int:
        return -(-max(map(max, self.segments.values())) // UNITS)

    def widths(self, atom: Atom) -> Widths:
        return self.segments[atom] if isinstance(atom, Var) else (1,)

    def tiles(self, atoms: Iterable[Atom]) -> int:
        return sum(len(self.widths(atom)) for atom in atoms)

    def chunks(self, product: Product) -> int:
        """How many matrices a part multiplies by: one for each term of each part's share of the vector."""
        return self.parts * product.passes.terms

    def chunk_shape(self, product: Product) -> tuple[int, int]:
        """[units of the result, units of the vector]. A sum adds the vector's segments up first."""
        return UNITS * self.tiles([product.result]), UNITS * (self.tiles([product.vector]) if product.dot else 1)
