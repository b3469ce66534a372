"""From a loop to a program. It knows equations and buffers, and nothing of cells or of LLVM."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxrnn.backends.cpu import operations, values
from jaxrnn.backends.cpu.program import (
    FIXED_OPERANDS,
    Access,
    Buffer,
    Matmul,
    Node,
    Place,
    Program,
    Stage,
    Total,
    Unsupported,
    Weight,
    constant,
    load,
)
from jaxrnn.backends.cpu.stage import StageBuilder
from jaxrnn.backends.cpu.values import Piece, Value
from jaxrnn.plan import equations as eq
from jaxrnn.plan import stages, totals
from jaxrnn.plan.dots import WeightDot, as_weight_dot
from jaxrnn.plan.equations import Atom, Equations
from jaxrnn.plan.loop import Loop

MOST_EQUATIONS, MOST_NODES = 2000, 6000  # more take too long to compile
DEEPEST_INLINED, CHAINS = 32, 4  # of a matmul that is written out: its terms, and the sums that share them
DURING, AFTER = 1, 2  # the places of the stages in `stages.Stages`
Destination = tuple[Atom, Buffer]

# Lowering first asks whether a loop has a program, and then asks for the program.
_programs: weakref.WeakKeyDictionary[Loop, dict[int, Program]] = weakref.WeakKeyDictionary()


def _is_outer_product(equation: JaxprEqn) -> bool:
    (contracted, _), (shared, _) = equation.params["dimension_numbers"]
    return not shared and all(equation.invars[0].aval.shape[axis] == 1 for axis in contracted)


def translate(loop: Loop, inline_up_to: int = 0) -> Program:
    """Raises `Unsupported`. A recurrent matmul of up to `inline_up_to` weights is written out as an expression."""
    known = _programs.setdefault(loop, {})
    if inline_up_to not in known:
        program = _Translation(_checked(loop), inline_up_to).program()
        if (size := program.size()) > MOST_NODES:
            raise Unsupported(f"takes up to {MOST_NODES} vector operations a step, and this one needs {size}")
        known[inline_up_to] = program
    return known[inline_up_to]


def _checked(loop: Loop) -> Loop:
    """`loop` with no calls left in it, once it is known to have only what a kernel has."""
    loop = loop.without_calls()
    equations, writes = loop.equations, loop.writes.flat()
    if len(equations) > MOST_EQUATIONS:
        raise Unsupported(f"takes up to {MOST_EQUATIONS} operations a step, and this one has {len(equations)}")
    for equation in equations:
        operations.check(equation)
    for atom in *loop.reads.flat(), *writes:
        if atom.aval.dtype not in operations.TYPES or atom.aval.size == 0:
            raise Unsupported(f"cannot carry a value of type {atom.aval.str_short()}")
    return loop


class _Translation:
    def __init__(self, loop: Loop, inline_up_to: int) -> None:
        self.output_count = len(loop.writes.outputs)
        self.loop, self.products = totals.factored(loop, _is_outer_product)
        self.inline_up_to = inline_up_to
        atoms = [*loop.reads.flat(), *loop.writes.flat(), *eq.written_by(loop.equations)]
        self.itemsize = 8 if any(atom.aval.dtype == np.float64 for atom in atoms) else 4
        self.temporaries: list[Buffer] = []
        self.values: dict[Var, Value] = {}
        self.homes: dict[Var, Buffer] = {}  # the scratch in which a value must end up
        self.indices = itertools.count(len(FIXED_OPERANDS))

        reads = loop.reads
        rows, self.starts, inputs = (
            self.arrays(place, group)
            for place, group in ((Place.ROW, reads.rows), (Place.ROW, reads.state), (Place.TIMED, reads.inputs))
        )
        self.states = [Buffer(Place.STATE, index, var.aval.size) for index, var in enumerate(reads.state)]
        for var, buffer in zip((*reads.rows, *reads.state, *reads.inputs), (*rows, *self.states, *inputs), strict=True):
            self.values[var] = values.stored(Access(buffer), buffer.width)
        self.stages = stages.split(self.loop, lambda loop, equation: as_weight_dot(loop, equation) is not None)
        self.weights = {weight: next(self.indices) for weight in dict.fromkeys(self.weight_forms())}
        for weight, index in self.weights.items():
            if weight.contracted is None:
                var = reads.weights[weight.source]
                self.values[var] = values.stored(Access(Buffer(Place.WEIGHT, index, var.aval.size)), var.aval.size)

    def arrays(self, place: Place, atoms: Iterable[Atom]) -> list[Buffer]:
        return [Buffer(place, next(self.indices), atom.aval.size) for atom in atoms]

    def temporary(self, place: Place, width: int) -> Buffer:
        self.temporaries.append(Buffer(place, len(self.temporaries), width))
        return self.temporaries[-1]

    def weight_form(self, dot: WeightDot, is_recurrent: bool) -> Weight:
        is_inlined = is_recurrent and dot.depth * dot.width <= self.inline_up_to and dot.depth <= DEEPEST_INLINED
        return Weight(self.loop.reads.weights.index(dot.weight), dot.contracted, not is_inlined)

    def weight_forms(self) -> Iterable[Weight]:
        plain = eq.variables(self.loop.writes.flat())
        for equations in self.stages:
            for equation in equations:
                dot = as_weight_dot(self.loop, equation)
                plain |= eq.variables([dot.vector] if dot else equation.invars)
                if dot:
                    yield self.weight_form(dot, equations is self.stages.during)
        yield from (Weight(index) for index, var in enumerate(self.loop.reads.weights) if var in plain)

    def program(self) -> Program:
        loop = self.loop
        finals = self.arrays(Place.ROW, loop.reads.state)
        outputs = self.arrays(Place.TIMED, loop.writes.outputs[: self.output_count])
        factors = {
            id(a): (a, self.temporary(Place.CHUNK, a.aval.size)) for a in loop.writes.outputs[self.output_count :]
        }
        places = Place.CHUNK, Place.ROUND, Place.CHUNK
        before, during, after = map(self.stage, self.stages, self.stores(outputs, factors), places)
        sums = tuple(
            Total(next(self.indices), None if left is None else factors[id(left)][1], factors[id(right)][1])
            for left, right, _ in self.products
        )
        states = tuple(zip(self.starts, self.states, finals, strict=True))
        layout = self.itemsize, tuple(self.weights), states, tuple(outputs), tuple(self.temporaries)
        return Program(*layout, before, during, after, sums, next(self.indices))

    def stores(self, outputs: list[Buffer], factors: dict[int, Destination]) -> list[list[Destination]]:
        """What each stage stores: the results that it computes, and the values of its own that a later stage reads."""
        loop, kept = self.loop, dict(factors)
        owners = dict.fromkeys(loop.reads.state, DURING)
        for number, equations in enumerate(self.stages):
            owners |= dict.fromkeys(eq.written_by(equations), number)
        reads = {DURING: eq.read_by(self.stages.during, loop.writes.state), AFTER: eq.read_by(self.stages.after)}
        for number, read in reads.items():
            for var in read:
                if owners.get(var, number) < number and id(var) not in kept:
                    kept[id(var)] = var, self.temporary(Place.CHUNK, var.aval.size)
        stores: list[list[Destination]] = [[] for _ in self.stages]
        for atom, buffer in *kept.values(), *zip(loop.writes.outputs, outputs, strict=False):
            stores[owners.get(atom, AFTER) if isinstance(atom, Var) else AFTER].append((atom, buffer))
        for atom, state in zip(loop.writes.state, self.states, strict=True):
            stores[DURING].append((atom, Buffer(Place.NEXT, state.index, state.width)))
        return stores

    def stage(self, equations: Equations, stores: list[Destination], place: Place) -> Stage:
        stage = StageBuilder(functools.partial(self.temporary, place))
        self.homes = {atom: buffer for atom, buffer in reversed(stores) if isinstance(atom, Var) and buffer.is_scratch}
        homes = dict(self.homes)
        for equation in equations:
            if dot := as_weight_dot(self.loop, equation):
                results = [self.multiply(stage, dot, equation.outvars[0], place is Place.ROUND)]
            else:
                rule = operations.RULES[equation.primitive.name]
                results = rule(stage, equation, [self.value(atom) for atom in equation.invars])
            for var, value in zip(equation.outvars, results, strict=True):
                self.values[var] = self.rounded(stage, equation, var, value)
        written = {}
        for atom, buffer in stores:
            is_done = isinstance(atom, Var) and homes.get(atom) == buffer and atom not in self.homes
            if buffer.place is Place.CHUNK and isinstance(atom, Var):
                written[atom] = values.stored(Access(buffer), buffer.width)
            if not is_done:
                stage.store(self.value(atom), buffer)
        self.values |= written
        return stage.finish()

    def value(self, atom: Atom) -> Value:
        return (Piece(constant(atom.val), 1),) if isinstance(atom, Literal) else self.values[atom]

    def is_narrow(self, var: Var) -> bool:
        return jnp.issubdtype(var.aval.dtype, jnp.floating) and var.aval.dtype.itemsize < self.itemsize

    def rounded(self, stage: StageBuilder, equation: JaxprEqn, var: Var, value: Value) -> Value:
        if equation.primitive.name == "bitcast_convert_type" and var.aval.dtype.itemsize != self.itemsize:
            raise Unsupported("cannot read the bits of a float32 among float64 values")
        if equation.primitive.name in operations.EXACT or not self.is_narrow(var):
            return value
        return stage.elementwise(functools.partial(Node, "round_to", attribute=var.aval.dtype.name), [value])

    def multiply(self, stage: StageBuilder, dot: WeightDot, result: Var, is_recurrent: bool) -> Value:
        form = self.weight_form(dot, is_recurrent)
        weight = Buffer(Place.WEIGHT, self.weights[form], dot.depth * dot.width)
        value = self.value(dot.vector)
        if isinstance(dot.vector, Var) and dot.vector in self.homes and dot.vector not in self.loop.reads.state:
            value = stage.store(value, self.homes.pop(dot.vector))
        vector = stage.in_memory(value, scratch=form.packed)
        if form.packed:
            has_home = result in self.homes and not self.is_narrow(result)
            buffer = self.homes.pop(result) if has_home else stage.temporary(dot.width)
            return stage.multiply(Matmul(buffer, vector, weight, dot.depth))
        sums: list[Node] = []  # several, so that their latencies overlap
        for k in range(dot.depth):
            factors = load(vector._replace(offset=vector.offset + k, inner=0)), load(Access(weight, k * dot.width))
            sums.append(Node("mul", *factors) if len(sums) < CHAINS else Node("fmuladd", *factors, sums.pop(0)))
        while len(sums) > 1:
            sums.append(Node("add", sums.pop(0), sums.pop(0)))
        return (Piece(sums[0], dot.width),)
