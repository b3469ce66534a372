"""What the contenders written in JAX share: they differ in how they run a cell, and in nothing around it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks import problems
from benchmarks.entry import Entry
from benchmarks.problems import Batch, Recurrence, Step, Training

# Ragged batches are padded to a multiple of this, or each new length would be compiled anew.
BUCKET = 16


class Model(NamedTuple):
    """A contender's weights, the function that runs them, and the way back to the problem's layout."""

    params: Any
    apply: Callable[..., Any]
    export: Callable[[Any], Any]


def on_device(tree: Any, dtype: str) -> Any:
    def put(array: np.ndarray) -> jax.Array:
        # A copy, because a training step donates its buffers, and on a CPU they can alias NumPy's.
        return jax.device_put(np.array(array, jnp.dtype(dtype) if array.dtype.kind == "f" else array.dtype, order="C"))

    return jax.block_until_ready(jax.tree.map(put, tree))


def unrolls(problem: Recurrence) -> tuple[int, ...]:
    """The unroll factors worth a try: unrolling pays where a step costs little more than its dispatch."""
    return (1, 8) if jax.default_backend() != "cpu" or problem.batch * problem.width <= 64 else (1,)


def recurrence(
    column: str,
    variant: str,
    problem: Recurrence,
    model: Model,
    time_major: bool = True,
    compiler_options: dict[str, Any] | None = None,
) -> Entry:
    """`model.apply(params, xs, resets)` returns the outputs."""

    def arrange(array: np.ndarray) -> np.ndarray:
        return array if time_major or (problem.mode == "encode" and array.ndim == 2) else np.swapaxes(array, -3, -2)

    def loss(params: Any, xs: jax.Array, resets: jax.Array | None) -> jax.Array:
        return jnp.square(model.apply(params, xs, resets)).sum()

    def read(result: Any) -> Any:
        result = jax.device_get(result)
        if problem.mode != "gradient":
            return {"ys": arrange(result)}
        return {"weights": model.export(result[0]), "xs": arrange(result[1])}

    function = jax.grad(loss, (0, 1)) if problem.mode == "gradient" else model.apply
    if problem.mapped == "examples":
        axis = int(time_major)
        function = jax.vmap(function, (None, axis, None), (0, axis))
    elif problem.mapped == "models":
        function = jax.vmap(function, (0, None, None))
    resets = problem.resets if time_major or problem.resets is None else problem.resets.T
    arguments = on_device((model.params, arrange(problem.xs), resets), problem.dtype)
    return _entry(column, variant, jax.jit(function, compiler_options=compiler_options), arguments, read)


def step(column: str, variant: str, problem: Step, function: Callable[..., Any], params: Any, state: Any) -> Entry:
    """`function(params, state, x)` returns the new state and the output."""
    arguments = on_device((params, state, problem.x), problem.dtype)
    return Entry(column, variant, lambda: function(*arguments)[1].block_until_ready(), lambda y: {"y": y})


def training(column: str, variant: str, problem: Training, model: Model, state: Any, time_major: bool = True) -> Entry:
    """`model.apply(params, state, batch)` returns the loss and the state for the next batch."""
    optimiser = optax.chain(
        optax.clip_by_global_norm(problems.CLIP_NORM),
        optax.adamw(problems.LEARNING_RATE, weight_decay=problems.WEIGHT_DECAY),
    )

    @functools.partial(jax.jit, donate_argnums=0)
    def update(carry: Any, batch: Batch) -> tuple[Any, jax.Array]:
        params, moments, state = carry
        (loss, state), gradient = jax.value_and_grad(model.apply, has_aux=True)(params, state, batch)
        updates, moments = optimiser.update(gradient, moments, params)
        return (optax.apply_updates(params, updates), moments, state), loss

    params = on_device(model.params, problem.dtype)
    carry = jax.block_until_ready((params, jax.jit(optimiser.init)(params), state))
    batches = on_device([_bucketed(batch, time_major) for batch in problem.batches], problem.dtype)

    def call() -> list[jax.Array]:
        nonlocal carry
        losses = []
        for batch in batches:
            carry, loss = update(carry, batch)
            losses.append(loss)
        return jax.block_until_ready(losses)

    def read(losses: list[jax.Array]) -> Any:
        # Adam's first moment is a weighted sum of the gradients so far, so it checks them all.
        moment = jax.device_get(optax.tree_utils.tree_get(carry[1], "mu"))
        return {"losses": np.stack(jax.device_get(losses)), "weights": model.export(moment)}

    return _compiling(column, variant, call, read, lambda: [update.lower(carry, batch).compile() for batch in batches])


def head_loss(params: Any, features: jax.Array, batch: Batch) -> jax.Array:
    """The peers' linear head and mean cross-entropy, time-major."""
    logits = features @ params["head"] + params["head_bias"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.labels)
    if batch.lengths is None:
        return losses.mean()
    return losses.mean(where=jnp.arange(len(losses))[:, None] < batch.lengths)


def _bucketed(batch: Batch, time_major: bool) -> Batch:
    padding = 0 if batch.lengths is None else -len(batch.ids) % BUCKET
    ids, labels = (np.pad(array, ((0, padding), (0, 0))) for array in batch[:2])
    return Batch(ids, labels, batch.lengths) if time_major else Batch(ids.T, labels.T, batch.lengths)


def _entry(column: str, variant: str, function: Any, arguments: tuple[Any, ...], read: Callable[[Any], Any]) -> Entry:
    def call() -> Any:
        return jax.block_until_ready(function(*arguments))

    return _compiling(column, variant, call, read, lambda: [function.lower(*arguments).compile()])


def _compiling(
    column: str, variant: str, call: Callable[[], Any], read: Callable[[Any], Any], programs: Callable[[], list[Any]]
) -> Entry:
    def peak_bytes() -> int | None:
        """From XLA's plan of its buffers. The allocator's own peak cannot be reset, and counts autotuning."""
        if jax.default_backend() == "cpu":
            return None
        plans = [program.memory_analysis() for program in programs()]
        return max(plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes for plan in plans)

    return Entry(column, variant, call, read, programs, peak_bytes=peak_bytes)
