"""The newer cells and an attention decoder, beside the same equations in a hand-written `lax.scan`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks.contenders import OURS, jitted
from benchmarks.entry import Entry
from benchmarks.problems import LINEAR, MEMORY_LENGTH, Modern


def entries(column: str, problem: Modern) -> Iterator[Entry]:
    def outputs(params: Any, xs: jax.Array, _: None) -> jax.Array:
        cell, memory = params
        if column != "lax":
            return jaxrnn.scan(cell, xs, context=memory, time_major=True, backend="auto" if column == OURS else "scan")[
                1
            ]
        step = jax.vmap(lambda state, x, context: jaxrnn.call(cell, state, x, context=context))
        return jax.lax.scan(lambda state, x: step(state, x, memory), jaxrnn.initial_state(cell, problem.batch), xs)[1]

    if column in (OURS, "scan", "lax"):
        model = jitted.Model(_cell_and_memory(problem.cell, problem.batch, problem.width), outputs, jax.tree.leaves)
        yield jitted.recurrence(column, "time-major", problem, model)
    if column == "lax" and problem.cell in LINEAR:
        yield jitted.recurrence(column, "associative", problem, model._replace(apply=_associative))


def _associative(params: Any, xs: jax.Array, _: None) -> jax.Array:
    """jaxrnn's "parallel" back end is `lax.associative_scan` over the cell's slopes and offsets, in each direction."""
    return jaxrnn.scan(params[0], xs, time_major=True, backend="parallel")[1]


def _attend(params: Any, h: jax.Array, x: jax.Array, *, context: jax.Array) -> tuple[jax.Array, jax.Array]:
    cell, query = params
    return cell(h, jnp.concatenate([x, jax.nn.softmax(context @ (h @ query)) @ context]))


@functools.lru_cache(maxsize=1)
def _cell_and_memory(name: str, batch: int, width: int) -> tuple[jaxrnn.Cell, jax.Array | None]:
    cell_key, query_key, memory_key = jax.random.split(jax.random.key(0), 3)
    if name != "attention":
        sizes = (width,) * (3 if name == "ProjectedLSTM" else 2)
        cell = getattr(jaxrnn, name).init(cell_key, *sizes)
        # Weak enough feedback that rounding errors shrink from step to step. A layer norm undoes its weight's scale.
        field = "state_scale" if name == "LayerNormLSTM" else "state_weight"
        if hasattr(cell, field):
            cell = cell.replace(**{field: getattr(cell, field) / 4})
        return cell, None
    params = jaxrnn.GRU.init(cell_key, 2 * width, width), jax.random.normal(query_key, (width, width)) / width
    cell = jaxrnn.as_cell(_attend, params, lambda params: params[0].initial_state())
    return cell, jax.random.normal(memory_key, (batch, MEMORY_LENGTH, width))
