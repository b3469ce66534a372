"""The plan on `lax.scan`: any cell, any platform, with only the recurrent work left in the loop."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxrnn.plan import direct, saving, stages, totals
from jaxrnn.plan.loop import Loop, Operands, Results


def run(loop: Loop, operands: Operands, *, guard: bool = False) -> Results:
    """The results of `loop`. They are safe for JAX's reverse mode only with `guard`."""
    guard = guard or _notices_padding(loop.equations)
    plain, products = totals.factored(loop)
    state, outputs, _ = stages.run_staged(
        plain, operands, _is_worth_moving, functools.partial(direct.run, guard=guard), guard=guard
    )
    arrays = dict(zip(map(id, plain.writes.outputs), outputs, strict=True))
    sums = tuple(product.summed(arrays.get(id(product.left)), arrays[id(product.right)]) for product in products)
    return Results(state, outputs[: len(loop.writes.outputs)], sums)


def _is_worth_moving(_: Loop, equation: JaxprEqn) -> bool:
    """Elementwise work fuses into the step for nothing, whereas moving it costs an array."""
    return saving.is_expensive(equation)


def _notices_padding(equations: Iterable[JaxprEqn]) -> bool:
    """Whether discarding a masked step's results is too late: it could loop for ever, or call the user's code."""
    return any(
        equation.primitive.name in ("while", "pure_callback", "ffi_call")
        or any(_notices_padding(body.eqns) for body in jaxprs_in_params(equation.params))
        for equation in equations
    )
