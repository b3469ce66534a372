"""Flax Linen: `nn.RNN`, time-major, over Flax's own cell where it has one."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.contenders import equations, jitted
from benchmarks.entry import Entry
from benchmarks.problems import BUILT_IN, Arrays, Batch, Problem, Recurrence, Step, Training, state_count

COLUMN = "flax"
_CELLS = {"elman": nn.SimpleCell, "gru": nn.GRUCell, "lstm": nn.OptimizedLSTMCell}

# For each cell, the prefix of the dense layers that hold the bias, and the suffixes of the gates.
_DENSE_NAMES = {"elman": ("i", [""]), "gru": ("i", list("rzn")), "lstm": ("h", list("ifgo"))}


def entries(problem: Problem) -> Iterator[Entry]:
    match problem:
        case Recurrence():
            params, export = to_params(problem.cell, problem.weights), functools.partial(from_params, problem.cell)
            for unroll in jitted.unrolls(problem):
                model = jitted.Model(params, functools.partial(_outputs, problem, unroll), export)
                yield jitted.recurrence(COLUMN, f"unroll {unroll}", problem, model)
        case Step():
            cell = module(problem.cell, problem.width)
            function = jax.jit(lambda params, carry, x: cell.apply({"params": params}, carry, x))
            carry = problem.state[::-1] if problem.cell == "lstm" else problem.state[0]
            yield jitted.step(COLUMN, "jit", problem, function, to_params(problem.cell, problem.weights), carry)
        case Training():
            params = _map_cells(to_params, problem.cell, problem.weights)
            export = functools.partial(_map_cells, from_params, problem.cell)
            carries = [
                zero_carry(problem.cell, (problem.batch, problem.width), problem.dtype) for _ in range(problem.depth)
            ]
            model = jitted.Model(params, functools.partial(_loss, problem), export)
            yield jitted.training(COLUMN, "padded", problem, model, carries)


class UserCell(nn.RNNCellBase):
    """A cell that Flax lacks, written as its users write one."""

    kind: str

    @nn.compact
    def __call__(self, carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
        weights = dict(self.variables["params"])
        carry = equations.STEPS[self.kind](weights, carry, equations.project(weights, x))
        return carry, carry[0]

    @property
    def num_feature_axes(self) -> int:
        return 1


def module(cell: str, width: int) -> nn.RNNCellBase:
    return _CELLS[cell](width) if cell in BUILT_IN else UserCell(cell)


def zero_carry(cell: str, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> Any:
    state = equations.zero_state(cell, shape, dtype)
    return state[0] if cell in BUILT_IN and state_count(cell) == 1 else state


def to_params(cell: str, weights: Arrays) -> dict[str, Any]:
    if cell not in BUILT_IN:
        return weights
    biased, gates = _DENSE_NAMES[cell]
    params: dict[str, Arrays] = {side + gate: {} for side in "ih" for gate in gates}
    for side, leaf, name in ("i", "kernel", "input_weight"), ("h", "kernel", "state_weight"), (biased, "bias", "bias"):
        for gate, part in zip(gates, np.split(weights[name], len(gates), -1), strict=True):
            params[side + gate][leaf] = part
    if cell == "gru":
        params["hn"]["bias"] = weights["candidate_bias"]
    return params


def from_params(cell: str, params: dict[str, Any]) -> Arrays:
    if cell not in BUILT_IN:
        return params
    biased, gates = _DENSE_NAMES[cell]

    def joined(side: str, leaf: str) -> np.ndarray:
        return np.concatenate([params[side + gate][leaf] for gate in gates], -1)

    weights = {"input_weight": joined("i", "kernel"), "state_weight": joined("h", "kernel")}
    return (
        weights | {"bias": joined(biased, "bias")} | ({"candidate_bias": params["hn"]["bias"]} if cell == "gru" else {})
    )


def _map_cells(convert: Any, cell: str, weights: dict[str, Any]) -> dict[str, Any]:
    return weights | {"layers": [[convert(cell, one) for one in layer] for layer in weights["layers"]]}


def _run(cell: nn.RNNCellBase, params: Any, carry: Any, xs: jax.Array, unroll: int = 1, **options: Any) -> Any:
    rnn = nn.RNN(cell, time_major=True, unroll=unroll)
    return rnn.apply({"params": {"cell": params}}, xs, initial_carry=carry, **options)


def _outputs(problem: Recurrence, unroll: int, params: Any, xs: jax.Array, resets: jax.Array | None) -> jax.Array:
    cell = module(problem.cell, problem.width)
    carry = zero_carry(problem.cell, (*xs.shape[1:-1], problem.width), xs.dtype)
    if resets is None:
        ys = _run(cell, params, carry, xs, unroll)
        return ys[-1] if problem.mode == "encode" else ys

    # `nn.RNN` has no resets, so reinforcement learning code scans the cell itself.
    def body(carry: Any, inputs: tuple[jax.Array, jax.Array]) -> Any:
        x, reset = inputs
        return cell.apply({"params": params}, jax.tree.map(lambda part: jnp.where(reset[:, None], 0, part), carry), x)

    return jax.lax.scan(body, carry, (xs, resets), unroll=unroll)[1]


def _loss(problem: Training, params: Any, carries: list[Any], batch: Batch) -> tuple[jax.Array, list[Any]]:
    cell, features, ends = module(problem.cell, problem.width), params["table"][batch.ids], []
    for (forward, *backward), carry in zip(params["layers"], carries, strict=True):
        end, ys = _run(cell, forward, carry, features, return_carry=True)
        if backward:
            options = {"seq_lengths": batch.lengths, "reverse": True, "keep_order": True}
            end, ys = carry, jnp.concatenate([ys, _run(cell, backward[0], carry, features, 1, **options)], -1)
        features = ys
        ends.append(end)
    return jitted.head_loss(params, features, batch), ends
