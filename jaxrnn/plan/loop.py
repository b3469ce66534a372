"""The plan's one data structure: a step, and the role that each of its variables has in a loop over a batch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var

from jaxrnn.plan import equations as eq
from jaxrnn.plan.equations import Atom, Equations

Arrays = tuple[jax.Array, ...]
Levels = tuple[tuple[int, tuple[int | None, ...]], ...]  # the size and in_axes of nested vmaps, innermost first


class Operands(NamedTuple):
    """What a loop reads. In a step's own variables, the axes named here are absent."""

    weights: tuple[Any, ...]  # [...]
    rows: tuple[Any, ...]  # [batch, ...], constant in time
    state: tuple[Any, ...]  # [batch, ...]
    inputs: tuple[Any, ...]  # [batch, time, ...]
    live: Any = None  # [batch, time], or None when every step counts

    def flat(self) -> tuple[Any, ...]:
        return *self.weights, *self.rows, *self.state, *self.inputs, *([] if self.live is None else [self.live])


class Results(NamedTuple):
    """What a loop returns."""

    state: tuple[Any, ...]  # [batch, ...]
    outputs: tuple[Any, ...]  # [batch, time, ...]
    totals: tuple[Any, ...] = ()  # [...], summed over all live steps of all rows

    def flat(self) -> tuple[Any, ...]:
        return *self.state, *self.outputs, *self.totals


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loop:
    """One step of one row, to be run over `batch` rows of `steps` steps.

    A step that is not live holds the state, outputs zeros and adds nothing to the totals. The
    derivative of such a loop is again such a loop, so every back end needs this one rule only.
    """

    equations: Equations
    reads: Operands  # of Var
    writes: Results  # of Atom
    batch: int
    steps: int
    reverse: bool = False
    time_major: bool = False  # a hint: the layout that the arrays around the loop have in memory

    def replace(self, **changes: Any) -> Loop:
        return dataclasses.replace(self, **changes)

    def operands(self, flat: Iterable[Any]) -> Operands:
        """The inverse of `Operands.flat`."""
        *groups, live = _regroup(flat, self.reads[:4])
        return Operands(*groups, *live)

    def results(self, flat: Iterable[Any]) -> Results:
        """The inverse of `Results.flat`."""
        return Results(*_regroup(flat, self.writes)[:3])

    def bound(self, operands: Operands) -> dict[Var, Any]:
        """Each variable that the step reads, with its array."""
        return dict(zip(self.reads.flat(), operands._replace(live=None).flat(), strict=True))

    def without_calls(self) -> Loop:
        """The same values with every call replaced by its body. Custom derivative rules are lost."""
        equations, writes = eq.inline(self.equations, self.writes.flat(), eq.ALL_CALLS, None)
        return self.replace(equations=equations, writes=self.results(writes))

    def fed_by(self, values: Collection[Var]) -> set[Var]:
        """The parts of the state as which a next step reads any of `values`."""
        pairs = zip(self.reads.state, self.writes.state, strict=True)
        return {old for old, new in pairs if isinstance(new, Var) and new in values and self.steps != 1}

    def pruned(self, used: Sequence[bool]) -> tuple[Loop, Operands, Results]:
        """The loop that computes the `used` results, with flags for the operands and results that it keeps."""
        wanted = self.results(used)
        kept_state = wanted.state
        while True:
            kept = wanted._replace(state=kept_state)
            writes = Results(*map(keep, self.writes, kept))
            equations = eq.needed(self.equations, writes.flat())
            read = eq.read_by(equations, writes.flat())
            kept_state = tuple(flag or var in read for flag, var in zip(kept.state, self.reads.state, strict=True))
            if kept_state == kept.state:
                break
        flags = Operands(*(tuple(var in read for var in group) for group in self.reads[:4]))._replace(state=kept_state)
        reads = Operands(*map(keep, self.reads[:4], flags))
        return self.replace(equations=equations, reads=reads, writes=writes), flags, kept

    def __repr__(self) -> str:
        return f"Loop({self.batch} rows, {self.steps} steps: {' '.join(e.primitive.name for e in self.equations)})"


def under(levels: Levels, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under a `vmap` for each level."""
    for size, axes in levels:
        function = jax.vmap(function, axes, axis_size=size)
    return function


def to_all_levels(array: jax.Array, levels: Levels, index: int) -> jax.Array:
    """Broadcasts operand `index` along the levels that do not map it."""
    return under(tuple((size, (axes[index],)) for size, axes in levels), lambda array: array)(array)


def keep(values: Iterable[Any], flags: Iterable[bool]) -> tuple[Any, ...]:
    return tuple(value for value, flag in zip(values, flags, strict=True) if flag)


def spread(values: Iterable[Any], flags: Iterable[bool], other: Any = None) -> tuple[Any, ...]:
    """The inverse of `keep`, with `other` in the gaps."""
    remaining = iter(values)
    return tuple(next(remaining) if flag else other for flag in flags)


def _regroup(flat: Iterable[Any], like: Iterable[Sequence[Atom]]) -> list[tuple[Any, ...]]:
    """`flat` in groups as long as those of `like`, and then what is left."""
    remaining = iter(flat)
    return [*(tuple(next(remaining) for _ in group) for group in like), tuple(remaining)]
