"""The plan on `lax.scan`: any cell, any platform, with only the recurrent work left in the loop."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import jax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxrnn.plan import direct, saving, stages, totals
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Loop, Operands, Results

# On a CPU, older versions of XLA take three times as long over a step that holds one of these.
SLOW_IN_A_LOOP = {"log1p"} if jax.__version_info__ < (0, 12) else set()


def run(loop: Loop, operands: Operands, *, guard: bool = False) -> Results:
    """The results of `loop`. They are safe for JAX's reverse mode only with `guard`."""
    guard = guard or notices_padding(loop.equations)
    return around(functools.partial(direct.run, guard=guard), loop, operands, guard=guard)


def is_worth_moving(_: Loop, equation: JaxprEqn) -> bool:
    """Elementwise work fuses into the step for nothing, whereas moving it costs an array."""
    body = eq.inline([equation], equation.outvars, eq.ALL_CALLS, {})[0]
    return saving.is_expensive(equation) or any(inner.primitive.name in SLOW_IN_A_LOOP for inner in body)


def around(
    run: stages.Runner, loop: Loop, operands: Operands, *, leaves: stages.Choice = is_worth_moving, guard: bool = False
) -> Results:
    """Sums the totals, and does the work that `leaves` chooses, on all steps at once. `run` gets the rest of `loop`."""
    plain, products = totals.factored(loop)
    state, outputs, _ = stages.run_staged(plain, operands, leaves, run, guard=guard or notices_padding(loop.equations))
    arrays = dict(zip(map(id, plain.writes.outputs), outputs, strict=True))
    sums = tuple(product.summed(arrays.get(id(product.left)), arrays[id(product.right)]) for product in products)
    return Results(state, outputs[: len(loop.writes.outputs)], sums)


def notices_padding(equations: Iterable[JaxprEqn]) -> bool:
    """Whether discarding a masked step's results is too late: it could loop for ever, or call the user's code."""
    return any(
        equation.primitive.name in ("while", "pure_callback", "ffi_call")
        or any(notices_padding(body.eqns) for body in jaxprs_in_params(equation.params))
        for equation in equations
    )
