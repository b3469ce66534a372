"""jaxrnn, through its public API alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jaxrnn
from benchmarks.contenders import OURS, equations, jitted, linen
from benchmarks.entry import Entry
from benchmarks.problems import BUILT_IN, Arrays, Batch, Problem, Recurrence, Step, Training

_CELLS: dict[str, Any] = {"elman": jaxrnn.Elman, "gru": jaxrnn.GRU, "lstm": jaxrnn.LSTM}
_LAYOUTS = {True: "time-major", False: "batch-major"}


def entries(problem: Problem) -> Iterator[Entry]:
    if isinstance(problem, Step):
        yield _step(problem)
        return
    for time_major in (True, False) if problem.batch > 1 else (True,):
        yield _entry(OURS, problem, time_major=time_major)
    if isinstance(problem, Recurrence) and problem.author and problem.cell in BUILT_IN:
        yield _recurrence("built-in", problem, _built_in(problem), {"time_major": True})


def scan_entries(problem: Problem) -> Iterator[Entry]:
    if not isinstance(problem, Step):
        yield _entry("scan", problem, time_major=True, backend="scan")


def graph_entries(problem: Problem) -> Iterator[Entry]:
    if isinstance(problem, Recurrence):
        wrapped = _AUTHORS[problem.author](problem)
        yield _recurrence("graphs", problem, wrapped, {"time_major": True}, jaxrnn.cuda_graph_options())


def kernel_entries(problem: Problem) -> Iterator[Entry]:
    if not isinstance(problem, Step):
        yield _entry("kernel", problem, time_major=True, backend="kernel")


def checkpoint_entries(problem: Problem) -> Iterator[Entry]:
    if not isinstance(problem, Step):
        yield _entry("checkpoint", problem, time_major=True, checkpoint=True)


def _entry(column: str, problem: Recurrence | Training, **options: Any) -> Entry:
    if isinstance(problem, Training):
        return _training(column, problem, options)
    return _recurrence(column, problem, _AUTHORS[problem.author](problem), options)


Wrapped = tuple[jaxrnn.Cell, Callable[[Any], Arrays]]  # a cell, and the way back to the problem's weights


def _built_in(problem: Recurrence) -> Wrapped:
    return _CELLS[problem.cell](**problem.weights), lambda cell: _fields(cell, problem.weights)


def _fields(cell: jaxrnn.Cell, names: Arrays) -> Arrays:
    return {name: getattr(cell, name) for name in names}


def _by_user(problem: Recurrence) -> Wrapped:
    def step(weights: Any, state: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        state = equations.STEPS[problem.cell](weights, state, equations.project(weights, x))
        return state, state[0]

    def start(weights: Any) -> Any:
        return equations.zero_state(problem.cell, (problem.width,), problem.dtype)

    return _wrap(step, problem.weights, start, dict)


def _by_flax(problem: Recurrence) -> Wrapped:
    module = linen.module(problem.cell, problem.width)
    return _wrap(
        lambda params, carry, x: module.apply({"params": params}, carry, x),
        linen.to_params(problem.cell, problem.weights),
        lambda params: linen.zero_carry(problem.cell, (problem.width,), problem.dtype),
        functools.partial(linen.from_params, problem.cell),
    )


def _by_equinox(problem: Recurrence) -> Wrapped:
    import equinox

    names = "input_weight", "state_weight", "bias", "candidate_bias"

    def leaves(cell: Any) -> tuple[Any, ...]:
        return cell.weight_ih, cell.weight_hh, cell.bias, cell.bias_n

    blank = equinox.filter_eval_shape(equinox.nn.GRUCell, problem.inputs, problem.width, key=jax.random.key(0))
    return _wrap(
        lambda cell, h, x: (cell(x, h),) * 2,
        equinox.tree_at(leaves, blank, tuple(problem.weights[name].T for name in names)),
        lambda cell: jnp.zeros(problem.width, problem.dtype),
        lambda cell: {name: leaf.T for name, leaf in zip(names, leaves(cell), strict=True)},
    )


def _wrap(
    step: Callable[..., Any], params: Any, start: Callable[[Any], Any], export: Callable[[Any], Arrays]
) -> Wrapped:
    structure = jax.tree.structure(params)
    return jaxrnn.as_cell(step, params, start), lambda cell: export(
        jax.tree.unflatten(structure, jax.tree.leaves(cell))
    )


_AUTHORS = {None: _built_in, "user": _by_user, "flax": _by_flax, "equinox": _by_equinox}


def _recurrence(
    column: str,
    problem: Recurrence,
    wrapped: Wrapped,
    options: dict[str, Any],
    compiler_options: dict[str, Any] | None = None,
) -> Entry:
    def apply(cell: jaxrnn.Cell, xs: jax.Array, resets: jax.Array | None) -> jax.Array:
        if problem.mode == "encode":
            return jaxrnn.encode(cell, xs, **options)
        return jaxrnn.scan(cell, xs, resets=resets, **options)[1]

    (cell, export), time_major = wrapped, options["time_major"]
    model = jitted.Model(cell, apply, export)
    return jitted.recurrence(column, _LAYOUTS[time_major], problem, model, time_major, compiler_options)


def _step(problem: Step) -> Entry:
    def step(cell: jaxrnn.Cell, state: Any, x: jax.Array) -> Any:
        return jaxrnn.step(cell, x, state=state)

    function = jax.jit(step) if problem.mode == "in jit" else step
    state = jaxrnn.LSTMState(*problem.state) if problem.cell == "lstm" else problem.state[0]  # type: ignore[arg-type]
    return jitted.step(OURS, problem.mode, problem, function, _CELLS[problem.cell](**problem.weights), state)


def _training(column: str, problem: Training, options: dict[str, Any]) -> Entry:
    weights, time_major, carried = problem.weights, options["time_major"], problem.directions == 1
    layers = [[_CELLS[problem.cell](**one) for one in layer] for layer in weights["layers"]]
    network = jaxrnn.Stack(
        (
            jaxrnn.Embedding(weights["table"]),
            *(cells[0] if carried else jaxrnn.Bidirectional(*cells) for cells in layers),
            jaxrnn.Linear(weights["head"], weights["head_bias"]),
        )
    )

    def loss(network: jaxrnn.Stack, state: Any, batch: Batch) -> tuple[jax.Array, Any]:
        state, logits = jaxrnn.scan(network, batch.ids, state=state, lengths=batch.lengths, **options)
        steps = batch.ids.shape[0 if time_major else 1]
        mask = None if batch.lengths is None else jaxrnn.length_mask(batch.lengths, steps, time_major=time_major)
        return jaxrnn.cross_entropy(logits, batch.labels, mask=mask), state if carried else None

    def export(network: Any) -> dict[str, Any]:
        embedding, *middle, head = network.layers
        cells = [[layer] if carried else [layer.forward, layer.backward] for layer in middle]
        layers = [[_fields(cell, weights["layers"][0][0]) for cell in layer] for layer in cells]
        return {"table": embedding.table, "layers": layers, "head": head.weight, "head_bias": head.bias}

    state = None
    if carried:
        # Copies, because a buffer that appears twice cannot be donated.
        state = jax.tree.map(jnp.copy, jaxrnn.initial_state(jitted.on_device(network, problem.dtype), problem.batch))
    model = jitted.Model(network, loss, export)
    return jitted.training(column, _LAYOUTS[time_major], problem, model, state, time_major)
