"""From a loop to a program. It knows equations and tiles, and nothing of cells or of Pallas."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxrnn.backends.gpu import maths, precision, segments
from jaxrnn.backends.gpu.program import Instruction, Join, Map, Product, Program, Run, Unsupported
from jaxrnn.plan import equations as eq
from jaxrnn.plan import layouts
from jaxrnn.plan.dots import as_weight_dot
from jaxrnn.plan.equations import Atom
from jaxrnn.plan.loop import Loop

TYPES = {np.dtype(kind) for kind in (np.bool_, np.float16, jnp.bfloat16, np.float32)}
MOST_EQUATIONS = 500  # more take too long to compile


def translate(loop: Loop) -> Program:
    """Raises `Unsupported`."""
    loop = loop.without_calls()
    equations, writes = loop.equations, loop.writes.flat()
    if len(equations) > MOST_EQUATIONS:
        raise Unsupported(f"takes up to {MOST_EQUATIONS} operations a step, and this one has {len(equations)}")
    instructions = tuple(instruction for equation in equations for instruction in _instructions(loop, equation))
    for var in *loop.reads.flat(), *eq.written_by(equations):
        if var.aval.dtype not in TYPES or var.aval.size == 0:
            raise Unsupported(f"cannot carry a value of type {var.aval.str_short()}")
    read = eq.variables([*writes, *(atom for instruction in instructions for atom in _operands(instruction))])
    constants = *(weight for weight in loop.reads.weights if weight in read), *loop.reads.rows
    values = *constants, *loop.reads.state, *loop.reads.inputs, *(instruction.result for instruction in instructions)
    return Program(loop, instructions, constants, segments.cut(loop, instructions, values))


def is_tile_by_tile(equation: JaxprEqn) -> bool:
    """Whether the kernel has `equation`, and needs no other part and few cuts for it."""
    name, sizes = equation.primitive.name, {atom.aval.size for atom in equation.invars}
    if not TYPES.issuperset(atom.aval.dtype for atom in (*equation.invars, *equation.outvars)):
        return False
    return _is_map(equation) or (name == "broadcast_in_dim" and sizes == {1})


def _is_map(equation: JaxprEqn) -> bool:
    sizes = {1, equation.outvars[0].aval.size}
    fits = all(atom.aval.size in sizes and atom.aval.dtype in TYPES for atom in equation.invars)
    return equation.primitive.name in maths.FUNCTIONS and (fits or _converts_a_literal(equation))


def _converts_a_literal(equation: JaxprEqn) -> bool:
    return equation.primitive.name == "convert_element_type" and not eq.variables(equation.invars)


def _operands(instruction: Instruction) -> Sequence[Atom]:
    match instruction:
        case Map(operands=operands):
            return operands
        case Join(runs=runs):
            return [run.source for run in runs]
        case Product(vector=vector):
            return [vector]


def _instructions(loop: Loop, equation: JaxprEqn) -> Iterator[Instruction]:
    name, operands, result = equation.primitive.name, equation.invars, equation.outvars[0]
    sizes = [atom.aval.size for atom in operands]
    if dot := as_weight_dot(loop, equation):
        yield Product(result, dot.vector, precision.passes(equation), dot)
    elif name == "dot_general":
        yield from _small_dot(equation)
    elif name in layouts.UNMOVED or (name == "reduce_sum" and sizes == [result.aval.size]):
        yield Join(result, (Run(operands[0], 0, sizes[0]),))
    elif name == "reduce_sum" and result.aval.size == 1:
        yield Product(result, operands[0], precision.SUM)
    elif name in layouts.MOVES:
        starts = np.cumsum([0, *sizes])
        indices = (
            np.arange(a.aval.size).reshape(a.aval.shape) + start for a, start in zip(operands, starts, strict=False)
        )
        for var, moved in zip(equation.outvars, layouts.moved(equation, indices), strict=True):
            runs = tuple(_runs(operands, starts, moved.ravel()))
            # One element of a vector is in the first unit only, and a sum takes it to all the others.
            is_element = var.aval.size == 1 and runs[0].source.aval.size > 1
            yield Join(joined := Var(var.aval) if is_element else var, runs)
            if is_element:
                yield Product(var, joined, precision.SUM)
    elif _is_map(equation):
        yield Map(result, _narrowing(maths.function(equation), result), tuple(operands))
    else:
        raise Unsupported(f"has no {name} of {', '.join(atom.aval.str_short() for atom in operands)} in its loop")


def _narrowing(function: Callable[..., jax.Array], result: Var) -> Callable[..., jax.Array]:
    return lambda *tiles: maths.narrowed(function(*tiles), result.aval.dtype)


def _small_dot(equation: JaxprEqn) -> Iterator[Instruction]:
    """A number times a vector, or the inner product of two vectors."""
    (left, right), (result,) = equation.invars, equation.outvars
    small, large = sorted((left.aval, right.aval), key=lambda aval: aval.size)
    if small.size == 1:
        yield Map(result, _narrowing(jnp.multiply, result), (left, right))
    elif result.aval.size == 1 and large.size in large.shape and small.size in small.shape:
        terms = Var(large.update(dtype=np.dtype(np.float32)))
        yield Map(terms, jnp.multiply, (left, right))
        yield Product(result, terms, precision.SUM)
    else:
        raise Unsupported(f"has no matmul of shapes {left.aval.shape} and {right.aval.shape} within one step")


def _runs(operands: Sequence[Atom], starts: np.ndarray, indices: np.ndarray) -> Iterator[Run]:
    """`indices` count through the elements of all `operands`, each of which begins at one of `starts`."""
    owners = np.searchsorted(starts, indices, side="right") - 1
    continues = (np.diff(owners) == 0) & ((np.diff(indices) == 1) | (np.diff(starts)[owners[1:]] == 1))
    firsts = np.flatnonzero(np.r_[True, ~continues][: len(indices)])
    for first, size in zip(firsts, np.diff(firsts, append=len(indices)), strict=True):
        yield Run(operands[owners[first]], int(indices[first] - starts[owners[first]]), int(size))
