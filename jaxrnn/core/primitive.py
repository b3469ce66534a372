"""The primitive that runs a loop, and its rule for each transformation.

`loop_p` means `backends.scan.run`. Its JVP is the forward loop that saves values, then `linear_p`, which
means the JVP of that same plain loop and transposes to the backward loop. So first-order reverse mode
gets two fast loops, and every other transformation is at least right.

A `vmap` that cannot join the batch adds a level to `levels`, which holds the `in_axes` of each, innermost first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxrnn.backends import cpu
from jaxrnn.core import lowering
from jaxrnn.core.lowering import plain, refusal
from jaxrnn.plan import derivative, stages
from jaxrnn.plan import equations as eq
from jaxrnn.plan.loop import Levels, Loop, Operands, Results, keep, spread, to_all_levels, under

loop_p = core.Primitive("jaxrnn_loop")
linear_p = core.Primitive("jaxrnn_linearised_loop")
loop_p.multiple_results = linear_p.multiple_results = True


def run(loop: Loop, operands: Operands, backend: str) -> Results:
    """Runs `loop`, after taking out what no kernel could do and the state does not force on it."""
    return staged(loop, operands, functools.partial(_bind, backend=backend))


def staged(loop: Loop, operands: Operands, run: stages.Runner) -> Results:
    return stages.run_staged(loop, operands, cpu.is_foreign, run, guard=True)


def _bind(loop: Loop, operands: Operands, backend: str) -> Results:
    return loop.results(loop_p.bind(*operands.flat(), loop=loop, backend=backend, levels=()))


def _result_types(loop: Loop, levels: Levels) -> list[Any]:
    def with_axes(atom: Any, *sizes: int) -> Any:
        aval = atom.aval.update(weak_type=False)
        for size in (*reversed(sizes), *(size for size, _ in levels)):
            aval = core.unmapped_aval(size, 0, aval)
        return aval

    axes = (loop.batch,), (loop.batch, loop.steps), ()
    like = loop.writes._replace(state=loop.reads.state)
    return [with_axes(atom, *sizes) for group, sizes in zip(like, axes, strict=True) for atom in group]


loop_p.def_abstract_eval(lambda *_, loop, backend, levels: _result_types(loop, levels))
# Reached only outside jit, as under `jax.disable_jit` or when `jax_debug_nans` looks for a NaN's source.
loop_p.def_impl(lambda *arrays, loop, backend, levels: plain(*arrays, loop=loop, levels=levels))
mlir.register_lowering(loop_p, lowering.portably)
mlir.register_lowering(loop_p, lowering.for_cpu, platform="cpu")
mlir.register_lowering(loop_p, lowering.for_cuda, platform="cuda")


# Differentiation


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, loop: Loop, backend: str, levels: Levels) -> Any:
    varied = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    tangents = keep(tangents, varied)
    try:
        plan = derivative.differentiate(loop, loop.operands(varied))
    except derivative.NoDerivative as error:
        if backend == "kernel":
            raise refusal(str(error)) from error
        return _jvp_of(functools.partial(plain, loop=loop, levels=levels, guard=True), primals, tangents, varied)

    def forward(*arrays: jax.Array) -> Results:
        return run(plan.forward, loop.operands(arrays), backend)

    full = under(levels, forward)(*primals)
    results = full._replace(outputs=full.outputs[: len(loop.writes.outputs)]).flat()
    tangents = tuple(
        to_all_levels(t, levels, index) for t, index in zip(tangents, keep(range(len(varied)), varied), strict=True)
    )
    wider = tuple((size, axes + (0,) * (len(full.outputs) + len(tangents))) for size, axes in levels)
    linear = iter(linear_p.bind(*primals, *full.outputs, *tangents, plan=plan, backend=backend, levels=wider))
    return results, [next(linear) if eq.is_inexact(r) else ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results]


def _of_varied(function: Callable[..., Any], arrays: Sequence[Any], varied: Sequence[bool]) -> Callable[..., Any]:
    """`function`, with the `arrays` that are not `varied` filled in."""
    return lambda *chosen: function(
        *(a if c is None else c for a, c in zip(arrays, spread(chosen, varied), strict=True))
    )


def _jvp_of(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], varied: Sequence[bool]
) -> Any:
    return jax.jvp(_of_varied(function, primals, varied), keep(primals, varied), tuple(tangents))


def _linear_arguments(plan: derivative.Derivative, arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
    """The loop's operands, the outputs of its forward loop, and the tangents of its varied operands."""
    first = len(plan.varied.flat())
    second = first + len(plan.forward.writes.outputs)
    return tuple(arrays[:first]), tuple(arrays[first:second]), tuple(arrays[second:])


def _linear_plain(*arrays: jax.Array, plan: derivative.Derivative, backend: str, levels: Levels) -> Any:
    def tangents_out(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        primals, _, tangents = _linear_arguments(plan, arrays)
        guarded = functools.partial(plain, loop=plan.loop, levels=(), guard=True)
        results, tangents = _jvp_of(guarded, primals, tangents, plan.varied.flat())
        return keep(tangents, map(eq.is_inexact, results))

    return under(levels, tangents_out)(*arrays)


def _lower_linear(context: Any, *values: Any, **params: Any) -> Any:
    return lowering.lowered(functools.partial(_linear_plain, **params), params["plan"].loop, context, values)


def _linear_jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    varied = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    return _jvp_of(functools.partial(_linear_plain, **params), primals, keep(tangents, varied), varied)


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, plan: derivative.Derivative, backend: str, levels: Levels
) -> Any:
    primals, outputs, tangents = _linear_arguments(plan, arrays)
    known = *primals, *outputs
    inexact = plan.loop.results(map(eq.is_inexact, plan.loop.writes.flat()))

    def pull_back(cotangents: Sequence[Any], *known: jax.Array) -> tuple[jax.Array, ...]:
        primals, outputs, _ = _linear_arguments(plan, known)
        grouped = Results(*map(keep, plan.loop.results(spread(cotangents, inexact.flat())), inexact))
        return plan.pull_back(
            plan.loop.operands(primals), outputs, grouped, functools.partial(run, backend=backend)
        ).flat()

    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    pulled = under(tuple((size, (0, *axes[: len(known)])) for size, axes in levels), pull_back)(given, *known)
    return [None] * len(known) + [
        p if ad.is_undefined_primal(t) else None for p, t in zip(pulled, tangents, strict=True)
    ]


def _transpose_loop(cotangents: Sequence[Any], *arrays: Any, loop: Loop, backend: str, levels: Levels) -> Any:
    """For a loop that is itself linear, as a backward loop is: its transpose is its derivative anywhere."""
    linear = [ad.is_undefined_primal(array) for array in arrays]
    zeros = [ad.zeros_like_aval(array.aval) for array in keep(arrays, linear)]
    cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
    meaning = _of_varied(functools.partial(plain, loop=loop, levels=levels), arrays, linear)
    jax.eval_shape(jax.linear_transpose(meaning, *zeros), tuple(cotangents))  # raises if the loop is not linear
    bound = _of_varied(functools.partial(loop_p.bind, loop=loop, backend=backend, levels=levels), arrays, linear)
    return spread(jax.vjp(bound, *zeros)[1](cotangents), linear)


ad.primitive_jvps[loop_p] = _jvp
ad.primitive_transposes[loop_p] = _transpose_loop
ad.primitive_jvps[linear_p] = _linear_jvp
ad.primitive_transposes[linear_p] = _transpose
linear_p.def_impl(_linear_plain)
linear_p.def_abstract_eval(lambda *_, plan, backend, levels: [*filter(eq.is_inexact, _result_types(plan.loop, levels))])
mlir.register_lowering(linear_p, _lower_linear)


# Batching


def _to_front(arrays: Sequence[Any], axes: Sequence[int | None]) -> tuple[int, list[Any], tuple[int | None, ...]]:
    size = next(array.shape[axis] for array, axis in zip(arrays, axes, strict=True) if axis is not None)
    moved = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]
    return size, moved, tuple(None if axis is None else 0 for axis in axes)


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, loop: Loop, backend: str, levels: Levels) -> Any:
    size, arrays, axes = _to_front(arrays, axes)
    weight_count = len(loop.reads.weights)
    if levels or loop.writes.totals or size == 0 or 0 in axes[:weight_count]:
        results = loop_p.bind(*arrays, loop=loop, backend=backend, levels=(*levels, (size, axes)))
    else:
        rows = [
            jax.lax.collapse(batching.bdim_at_front(array, axis, size), 0, 2)
            for array, axis in zip(arrays[weight_count:], axes[weight_count:], strict=True)
        ]
        wider = loop.replace(batch=size * loop.batch)
        results = loop_p.bind(*arrays[:weight_count], *rows, loop=wider, backend=backend, levels=())
        results = [result.reshape(size, loop.batch, *result.shape[1:]) for result in results]
    return results, [0] * len(results)


def _batch_linear(
    arrays: Sequence[Any], axes: Sequence[int | None], *, plan: derivative.Derivative, backend: str, levels: Levels
) -> Any:
    size, arrays, axes = _to_front(arrays, axes)
    count = len(arrays) - sum(plan.varied.flat())
    tangents = [
        batching.bdim_at_front(array, axis, size) for array, axis in zip(arrays[count:], axes[count:], strict=True)
    ]
    level = size, axes[:count] + (0,) * len(tangents)
    results = linear_p.bind(*arrays[:count], *tangents, plan=plan, backend=backend, levels=(*levels, level))
    return results, [0] * len(results)


batching.primitive_batchers[loop_p] = _batch
batching.primitive_batchers[linear_p] = _batch_linear


# Unused results


def _prune(used: Sequence[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    equation = rest[-1]  # newer versions of JAX pass more before it
    if not any(used):
        return [False] * len(equation.invars), None
    loop, reads, writes = equation.params["loop"].pruned(used)
    read = [*reads.flat(), True][: len(equation.invars)]  # the mask, if there is one, is always read
    if all(read) and all(writes.flat()):
        return read, equation
    levels = tuple((size, keep(axes, read)) for size, axes in equation.params["levels"])
    return read, equation.replace(
        invars=list(keep(equation.invars, read)),
        outvars=list(keep(equation.outvars, writes.flat())),
        params=dict(equation.params, loop=loop, levels=levels),
    )


pe.dce_rules[loop_p] = _prune
