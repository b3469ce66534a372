"""The loop that a JAX expert writes: `lax.scan`, time-major, with the input matmul taken out of it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contenders import equations, jitted
from benchmarks.contenders.equations import State, Weights
from benchmarks.entry import Entry
from benchmarks.problems import Batch, Problem, Recurrence, Step, Training

COLUMN = "lax"


def entries(problem: Problem) -> Iterator[Entry]:
    match problem:
        case Recurrence():
            for unroll in jitted.unrolls(problem):
                model = jitted.Model(problem.weights, functools.partial(_outputs, problem, unroll), dict)
                yield jitted.recurrence(COLUMN, f"unroll {unroll}", problem, model)
        case Step():
            function = jax.jit(functools.partial(_step, problem.cell))
            yield jitted.step(COLUMN, "jit", problem, function, problem.weights, problem.state)
        case Training():
            model = jitted.Model(problem.weights, functools.partial(_loss, problem), dict)
            shape = problem.batch, problem.width
            states = [equations.zero_state(problem.cell, shape, problem.dtype) for _ in range(problem.depth)]
            yield jitted.training(COLUMN, "padded", problem, model, states)


def _step(cell: str, weights: Weights, state: State, x: jax.Array) -> tuple[State, jax.Array]:
    state = equations.STEPS[cell](weights, state, equations.project(weights, x))
    return state, state[0]


def _loop(
    cell: str, weights: Weights, state: State, xs: jax.Array, resets: jax.Array | None, **options: Any
) -> tuple[State, jax.Array]:
    def body(state: State, inputs: tuple[jax.Array, jax.Array | None]) -> tuple[State, jax.Array]:
        projected, reset = inputs
        if reset is not None:
            state = tuple(jnp.where(reset[..., None], 0, part) for part in state)
        state = equations.STEPS[cell](weights, state, projected)
        return state, state[0]

    return jax.lax.scan(body, state, (equations.project(weights, xs), resets), **options)


def _outputs(problem: Recurrence, unroll: int, weights: Weights, xs: jax.Array, resets: jax.Array | None) -> jax.Array:
    state = equations.zero_state(problem.cell, (*xs.shape[1:-1], problem.width), xs.dtype)
    state, ys = _loop(problem.cell, weights, state, xs, resets, unroll=unroll)
    return state[0] if problem.mode == "encode" else ys


def _loss(problem: Training, params: Any, states: list[State], batch: Batch) -> tuple[jax.Array, list[State]]:
    # Read backwards, a row begins at its last real step; what the padding leaves in the outputs is never used.
    starts = None if batch.lengths is None else jnp.arange(len(batch.ids))[:, None] == batch.lengths - 1
    features, ends = params["table"][batch.ids], []
    for (forward, *backward), state in zip(params["layers"], states, strict=True):
        end, ys = _loop(problem.cell, forward, state, features, None)
        if backward:
            _, reversed_ys = _loop(problem.cell, backward[0], state, features, starts, reverse=True)
            end, ys = state, jnp.concatenate([ys, reversed_ys], -1)
        features = ys
        ends.append(end)
    return jitted.head_loss(params, features, batch), ends
