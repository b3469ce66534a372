"""What every layer of a model reads at every step, and the gradients that reach what it returns.

Each layer runs with zeros added to its new state and its output, and one backward pass gives the gradients
of those zeros. With them, any one step's weight gradient needs only that step.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxrnn
from jaxrnn.cell import PyTree
from jaxrnn.checks import as_key

Path = tuple[str | int, ...]  # attributes and indices, from a model to a layer in it
Loss = Callable[[PyTree, PyTree, jax.Array], jax.Array]  # of the final state, the outputs and `Tape.lag`


class Reading(NamedTuple):
    """What a layer is called with at one step."""

    state: PyTree
    x: PyTree
    keys: dict[str, jax.Array]  # the random extras, as raw key data


class Track(NamedTuple):
    """One layer that has no parts. Its arrays have the leading axes of `xs`."""

    path: Path
    reading: Reading
    state_gradient: PyTree  # None for a leaf that has no derivative
    output_gradient: PyTree  # zero for an output that is a part of the state, whose gradient includes it

    @property
    def name(self) -> str:
        return "layer" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path)

    def within(self, model: Any) -> jaxrnn.Cell:
        for part in self.path:
            model = model[part] if isinstance(part, int) else getattr(model, part)
        return model


@dataclasses.dataclass(frozen=True)
class Tape:
    """A run of a model. `lag` counts the real steps read after each step, and is -1 at the others."""

    model: jaxrnn.Cell
    tracks: list[Track]
    weight_gradient: PyTree
    input_gradient: PyTree
    lag: jax.Array
    time_axis: int
    options: dict[str, Any]

    def map_steps(self, function: Callable[[jaxrnn.Cell], PyTree]) -> PyTree:
        """`function` of each step's term in the weight gradient. Only one step's term is held at a time."""

        def effect(model: jaxrnn.Cell, items: list[PyTree], live: jax.Array) -> jax.Array:
            pairs = zip(self.tracks, items, strict=True)
            return sum((self._replay(track.within(model), item, live) for track, item in pairs), jnp.zeros(()))

        items = [(track.reading, track.state_gradient, track.output_gradient) for track in self.tracks]
        steps = jax.tree.map(lambda array: jnp.moveaxis(array, self.time_axis, 0), (items, self.lag >= 0))
        return jax.lax.map(lambda step: function(jax.grad(effect)(self.model, *step)), steps)

    def _replay(self, layer: jaxrnn.Cell, item: PyTree, live: jax.Array) -> jax.Array:
        """What `layer` returns at one step, times the gradients that reach it."""

        def step(layer: jaxrnn.Cell, nothing: tuple[()], item: PyTree, **extras: Any) -> tuple[tuple[()], jax.Array]:
            (state, x, keys), *gradients = item
            for name, data in keys.items():
                extras[name] = jax.random.wrap_key_data(data, impl=jax.random.key_impl(self.options["key"]))
            results = jax.tree.leaves(_differentiable(jaxrnn.call(layer, state, x, **extras)))
            pairs = zip(results, jax.tree.leaves(gradients), strict=True)
            return nothing, sum(((a * b.astype(a.dtype)).real.astype(float).sum() for a, b in pairs), jnp.zeros(()))

        cell, leaves = _as_cell(step, layer, lambda _: (), item, live.ndim)
        return jaxrnn.step(cell, leaves, mask=live, context=self.options.get("context"))[1].sum()


def record(layer: jaxrnn.Cell, xs: PyTree, loss: Loss, options: dict[str, Any]) -> Tape:
    """Runs `jaxrnn.scan(layer, xs, **options)` and the gradient of `loss`. The arguments must have been checked."""
    options = {name: value for name, value in options.items() if value is not None}
    if "key" in options:
        options["key"] = as_key(options["key"])
    start, xs = options.pop("state", None), jax.tree.map(jnp.asarray, xs)
    first, rank = jax.tree.leaves(xs)[0], jax.tree.leaves(jax.tree.broadcast(layer.input_rank, xs))[0]
    leading = first.shape[: first.ndim - rank]
    time_axis = 0 if options.get("time_major") else len(leading) - 1
    if 0 in leading:
        raise ValueError(f"There is no gradient to analyse, since the batch and time axes of xs are {leading}.")
    lag = _lags(leading, time_axis, options)

    def run(walk: _Run, layer: jaxrnn.Cell, xs: PyTree) -> tuple[PyTree, PyTree]:
        return walk((), layer, start, xs, bool(options.get("reverse")))

    def objective(layer: jaxrnn.Cell, input_nudges: PyTree, nudges: list[PyTree]) -> tuple[jax.Array, list[Reading]]:
        walk = _Run(len(leading), options, nudges)
        return loss(*run(walk, layer, _added(xs, input_nudges)), lag), walk.readings

    survey = _Run(len(leading), options, None)
    _, returns = jax.eval_shape(lambda: (run(survey, layer, xs), survey.returns))
    zeros = jax.tree.map(jnp.zeros_like, _differentiable((xs, returns)))
    (by_weights, by_inputs, by_returns), readings = jax.grad(objective, (0, 1, 2), has_aux=True)(layer, *zeros)
    tracks = [Track(path, read, *pair) for path, read, pair in zip(survey.paths, readings, by_returns, strict=True)]
    return Tape(layer, tracks, by_weights, by_inputs, lag, time_axis, options)


class _Run:
    """Runs a model layer by layer, adding the next of `nudges` to what each returns."""

    def __init__(self, axes: int, options: dict[str, Any], nudges: list[PyTree] | None) -> None:
        self.axes, self.options = axes, options
        self.nudges = itertools.repeat(None) if nudges is None else iter(nudges)
        self.paths: list[Path] = []
        self.readings: list[Reading] = []
        self.returns: list[PyTree] = []

    def __call__(self, path: Path, layer: Any, state: PyTree, xs: PyTree, reverse: bool) -> Any:
        step = type(layer).__call__  # a subclass with a step of its own is a cell like any other
        if step is jaxrnn.Frozen.__call__:
            return self((*path, "value"), layer.value, state, xs, reverse)
        if step is jaxrnn.Residual.__call__:
            state, ys = self((*path, "layer"), layer.layer, state, xs, reverse)
            return state, self._join(lambda x, y: jax.tree.map(jnp.add, x, y), xs, ys)
        if step is jaxrnn.Stack.__call__:
            states = list(state or [None] * len(layer.layers))
            for index, part in enumerate(layer.layers):
                states[index], xs = self((*path, "layers", index), part, states[index], xs, reverse)
            return tuple(states), xs
        if step is jaxrnn.Bidirectional.__call__:
            forward, backward = state or (None, None)
            forward, ahead = self((*path, "forward"), layer.forward, forward, xs, reverse)
            backward, behind = self((*path, "backward"), layer.backward, backward, xs, not reverse)
            return (forward, backward), self._join(layer.merged, ahead, behind)

        options: dict[str, Any] = self.options | {"state": state, "reverse": reverse}
        if "key" in options:
            options["key"] = jax.random.fold_in(options["key"], len(self.paths))
        cell, leaves = _as_cell(_nudged, layer, type(layer).initial_state, (xs, next(self.nudges)), self.axes)
        state, (reading, returned) = jaxrnn.scan(cell, leaves, **options)
        self.paths.append(path)
        self.readings.append(reading)
        self.returns.append(returned)
        return state, returned[1]

    def _join(self, join: Callable[[PyTree, PyTree], PyTree], *pair: PyTree) -> PyTree:
        cell, leaves = _as_cell(lambda _, state, x, **__: (state, join(*x)), (), lambda _: (), pair, self.axes)
        return jaxrnn.scan(cell, leaves, **self.options)[1]


def _nudged(layer: jaxrnn.Cell, state: PyTree, item: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
    x, nudges = item
    plain_state, plain_y = jaxrnn.call(layer, state, x, **extras)
    new_state, y = _added((plain_state, plain_y), nudges)
    # An output that is a part of the state shares its nudge, so that the gradient by that state counts both uses.
    shared = dict(zip(map(id, jax.tree.leaves(plain_state)), jax.tree.leaves(new_state), strict=True))
    y = jax.tree.map(lambda plain, own: shared.get(id(plain), own), plain_y, y)
    keys = {name: jax.random.key_data(key) for name, key in extras.items() if name != "context" and key is not None}
    return new_state, (Reading(state, x, keys), (new_state, y))


def _as_cell(
    step: Callable[..., Any], params: PyTree, start: Callable[..., Any], xs: PyTree, axes: int
) -> tuple[jaxrnn.Cell, tuple[jax.Array, ...]]:
    """A cell for any inputs with so many leading `axes`, and those inputs in the form that it takes."""
    leaves, structure = jax.tree.flatten(xs)

    def flat_step(params: PyTree, state: PyTree, leaves: tuple[jax.Array, ...], **extras: Any) -> Any:
        return step(params, state, jax.tree.unflatten(structure, leaves), **extras)

    return jaxrnn.as_cell(flat_step, params, start, input_rank=tuple(a.ndim - axes for a in leaves)), tuple(leaves)


def _lags(leading: tuple[int, ...], time_axis: int, options: dict[str, Any]) -> jax.Array:
    echo = jaxrnn.as_cell(lambda _, state, x: (state, x), (), lambda _: (), input_rank=0)
    padding = {name: options[name] for name in ("lengths", "mask", "time_major") if name in options}
    ones = jax.lax.optimization_barrier(jnp.ones(leading, jnp.int32))  # XLA takes minutes to fold a long constant sum
    live = jaxrnn.scan(echo, ones, **padding)[1]
    return jnp.where(live == 1, jax.lax.cumsum(live, time_axis, reverse=not options.get("reverse")) - 1, -1)


def _differentiable(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact) else None, tree)


def _added(tree: PyTree, nudges: PyTree) -> PyTree:
    def add(nudge: jax.Array | None, value: Any) -> Any:
        return value if nudge is None else jnp.asarray(value, nudge.dtype) + nudge

    return jax.tree.map(add, nudges, tree, is_leaf=lambda node: node is None)
