"""Tracing a function to one flat list of equations, and querying and evaluating such lists."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

Atom = Any  # a Var or a Literal
Equations = tuple[JaxprEqn, ...]

# Calls that mean nothing but their body, with the parameter that holds it.
PLAIN_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
# Calls that also carry a derivative rule, and so stay whole until nothing more will be differentiated.
ALL_CALLS = PLAIN_CALLS | {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


class Traced(NamedTuple):
    """A function as equations. `arguments` and `results` are pytrees of atoms."""

    equations: Equations
    arguments: Any
    results: Any
    constants: dict[Var, Any]  # what the function closed over, tracers included


def trace(function: Callable[..., Any], *arguments: Any) -> Traced:
    """Traces `function` on pytrees of abstract values."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    constants = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    equations, results = inline(closed.jaxpr.eqns, closed.jaxpr.outvars, PLAIN_CALLS, constants)
    return Traced(
        equations,
        jax.tree.unflatten(jax.tree.structure(arguments), closed.jaxpr.invars),
        jax.tree.unflatten(jax.tree.structure(shapes), results),
        constants,
    )


def inline(
    equations: Iterable[JaxprEqn], results: Sequence[Atom], calls: Mapping[str, str], constants: dict[Var, Any] | None
) -> tuple[Equations, tuple[Atom, ...]]:
    """Replaces `calls` by their bodies, and drops what `results` do not need.

    The constants of a body are added to `constants`; without that, a call that has any stays whole, and casts
    of integer literals are done at once, which suits a code generator that has no integers.
    """
    flat: list[JaxprEqn] = []

    def expand(equations: Iterable[JaxprEqn], results: Sequence[Atom], names: dict[Var, Atom]) -> list[Atom]:
        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

        for equation in equations:
            operands = renamed(equation.invars)
            body = equation.params.get(calls.get(equation.primitive.name, ""))
            values = getattr(body, "consts", ())
            outputs: list[Atom]
            if constants is None and _casts_integer_literal(equation, operands):
                aval = equation.outvars[0].aval
                outputs = [Literal(np.asarray(operands[0].val).astype(aval.dtype), aval)]
            elif body is None or (values and constants is None):
                outputs = [Var(var.aval) for var in equation.outvars]
                flat.append(equation.replace(invars=operands, outvars=outputs))
            else:
                body = getattr(body, "jaxpr", body)
                if constants is not None:
                    constants.update(zip(body.constvars, values, strict=True))
                outputs = expand(body.eqns, body.outvars, dict(zip(body.invars, operands, strict=True)))
            names.update(zip(equation.outvars, outputs, strict=True))
        return renamed(results)

    results = expand(equations, results, {})
    return needed(flat, results), tuple(results)


def _casts_integer_literal(equation: JaxprEqn, operands: Sequence[Atom]) -> bool:
    is_cast = equation.primitive.name in ("convert_element_type", "pvary")
    return is_cast and isinstance(operands[0], Literal) and operands[0].aval.dtype.kind == "i"


def variables(atoms: Iterable[Atom]) -> dict[Var, None]:
    """The distinct variables among `atoms`, as an ordered set."""
    return dict.fromkeys(atom for atom in atoms if isinstance(atom, Var))


def read_by(equations: Iterable[JaxprEqn], results: Iterable[Atom] = ()) -> dict[Var, None]:
    return variables(atom for equation in equations for atom in equation.invars) | variables(results)


def written_by(equations: Iterable[JaxprEqn]) -> dict[Var, JaxprEqn]:
    return {var: equation for equation in equations for var in equation.outvars}


def needed(equations: Sequence[JaxprEqn], results: Iterable[Atom]) -> Equations:
    """The equations that `results` depend on, and those with an effect."""
    wanted, kept = variables(results), []
    for equation in reversed(equations):
        if equation.effects or any(var in wanted for var in equation.outvars):
            wanted |= variables(equation.invars)
            kept.append(equation)
    return tuple(reversed(kept))


def partition(equations: Iterable[JaxprEqn], sources: Collection[Var]) -> tuple[Equations, Equations]:
    """The equations that do not depend on `sources`, and those that read or write one or depend on one."""
    reached, free, dependent = set(sources), [], []
    for equation in equations:
        if reached.isdisjoint([*variables(equation.invars), *equation.outvars]):
            free.append(equation)
        else:
            reached.update(equation.outvars)
            dependent.append(equation)
    return tuple(free), tuple(dependent)


def without(equations: Iterable[JaxprEqn], others: Iterable[JaxprEqn]) -> Equations:
    excluded = set(map(id, others))
    return tuple(equation for equation in equations if id(equation) not in excluded)


def evaluate(equations: Iterable[JaxprEqn], known: Mapping[Var, Any], results: Iterable[Atom]) -> tuple[Any, ...]:
    """Runs `equations` as JAX code, under whatever transformations are active."""
    values = dict(known)

    def read(atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in equations:
        primitive = equation.primitive
        with equation.ctx.manager:
            outputs = primitive.bind(*map(read, equation.invars), **primitive.get_bind_params(equation.params))
        values.update(zip(equation.outvars, outputs if primitive.multiple_results else [outputs], strict=True))
    return tuple(
        jnp.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom] for atom in results
    )


def is_inexact(value: Any) -> bool:
    """Whether an array, an abstract value or an atom has a derivative."""
    return jnp.issubdtype(getattr(value, "aval", value).dtype, jnp.inexact)


def abstract(aval: Any, leading: int = 0) -> jax.ShapeDtypeStruct:
    """What to trace on for a value of type `aval`, less its `leading` axes."""
    varying = aval.manual_axis_type
    sharding = jax.NamedSharding(aval.sharding.mesh, jax.P()) if varying.varying else None
    return jax.ShapeDtypeStruct(
        aval.shape[leading:], aval.dtype, weak_type=aval.weak_type, sharding=sharding, manual_axis_type=varying
    )


def zeros(atom: Atom, *axes: int) -> jax.Array:
    """Zeros for `atom` with `axes` in front, varying over the same devices."""
    array = jnp.zeros((*axes, *atom.aval.shape), atom.aval.dtype)
    varying = tuple(atom.aval.manual_axis_type.varying)
    return jax.lax.pcast(array, varying, to="varying") if varying else array
