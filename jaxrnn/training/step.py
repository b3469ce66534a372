"""The compiled training step and its counterpart for validation, on one device or on a mesh."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh

from jaxrnn import static
from jaxrnn.cell import PyTree
from jaxrnn.checks import as_key, shown
from jaxrnn.signatures import check_signature
from jaxrnn.training import shards

if TYPE_CHECKING:
    import optax


class Loss(NamedTuple):
    """What a loss function returns when it has more to say than a number.

    >>> mask = jaxrnn.length_mask(jnp.array([1, 2]), 3)
    >>> int(jaxrnn.training.Loss(jnp.array(0.5), count=mask.sum()).count)
    3
    """

    mean: Any
    count: Any = None  # what `mean` is a mean of; by default, the batch's rows
    state: PyTree = None  # given to the next call as `state`
    metrics: dict[str, Any] | None = None  # more means over the same count


LossFunction = Callable[..., Loss | jax.Array]
CompilerOptions = Mapping[str, Any]


class Parts(struct.PyTreeNode):
    """A model taken apart, so that only its floating-point arrays are trained and only arrays meet `jit`."""

    params: PyTree  # the model, with None for every leaf that is not trained
    buffers: tuple[Any, ...]
    constants: tuple[Any, ...] = static()
    structure: Any = static()

    @classmethod
    def of(cls, model: PyTree) -> Parts:
        leaves, structure = jax.tree.flatten(model)
        arrays = [jnp.asarray(a) if isinstance(a, jax.Array | np.ndarray | np.generic) else None for a in leaves]
        params = [a if a is not None and jnp.issubdtype(a.dtype, jnp.inexact) else None for a in arrays]
        buffers = tuple(a if p is None else None for a, p in zip(arrays, params, strict=True))
        constants = tuple(leaf if a is None else None for leaf, a in zip(leaves, arrays, strict=True))
        return cls(jax.tree.unflatten(structure, params), buffers, constants, structure)

    def joined(self) -> PyTree:
        choices = zip(self.structure.flatten_up_to(self.params), self.buffers, self.constants, strict=True)
        return self.structure.unflatten(next(leaf for leaf in choice if leaf is not None) for choice in choices)


class TrainState(struct.PyTreeNode):
    """All that one training step hands to the next. See `make_step` for an example."""

    parts: Parts
    optimizer_state: PyTree
    key: jax.Array
    step: jax.Array  # the number of updates so far
    state: PyTree = None  # what the loss last returned as `state`; `replace(state=None)` starts afresh

    @classmethod
    def create(cls, model: PyTree, optimizer: optax.GradientTransformation, key: jax.Array | None = None) -> TrainState:
        """Floating-point arrays in `model` are trained, and other leaves kept. `key` seeds dropout."""
        parts = Parts.of(model)
        if not jax.tree.leaves(parts.params):
            raise ValueError("model has no floating-point array to train. Python numbers in it count as constants.")
        if not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be an Optax optimiser, such as optax.adam(1e-3), but is {optimizer!r}.")
        if key is not None:
            as_key(key)  # only as a check, since checkpoints hold the key in the form that it came in
        return cls(parts, optimizer.init(parts.params), jax.random.key(0) if key is None else key, jnp.int32(0))

    @property
    def model(self) -> PyTree:
        return self.parts.joined()


def make_step(
    loss: LossFunction,
    optimizer: optax.GradientTransformation,
    *,
    mesh: Mesh | None = None,
    compiler_options: CompilerOptions | None = None,
) -> Callable[[TrainState, PyTree], tuple[TrainState, Loss]]:
    """The compiled step that `fit` runs: `step(train, batch) -> (train, Loss)`. It leaves its arguments usable.

    `loss`, `mesh` and `compiler_options` are as for `fit`. The returned metrics include `gradient_norm`.

    >>> import optax
    >>> optimizer = optax.sgd(0.5)
    >>> step = jaxrnn.training.make_step(lambda w, batch, key: jaxrnn.l2_loss(w, batch), optimizer)
    >>> train, loss = step(jaxrnn.training.TrainState.create(jnp.zeros(1), optimizer), jnp.array([3.0]))
    >>> train.model.tolist(), float(loss.mean)
    ([3.0], 9.0)
    """
    _check_setting(loss, mesh)
    update = _compiled_with(compiler_options, _update)

    def step(train: TrainState, batch: PyTree) -> tuple[TrainState, Loss]:
        if mesh is not None:
            train = shards.copied(train.replace(state=None), mesh).replace(state=shards.split(train.state, mesh))
        return update(loss, optimizer, mesh, train, shards.split(batch, mesh))

    return step


def evaluate(
    model: PyTree,
    loss: LossFunction,
    batches: Iterable[Any],
    *,
    mesh: Mesh | None = None,
    compiler_options: CompilerOptions | None = None,
) -> dict[str, float]:
    """The means of the loss and its metrics over `batches`, weighted by their counts, with `key=None`.

    >>> batches = [jnp.array([1.0, 1.0, 1.0]), jnp.array([5.0])]
    >>> jaxrnn.training.evaluate(jnp.ones(()), lambda w, batch, key: w * batch.mean(), batches)
    {'loss': 2.0}
    """
    _check_setting(loss, mesh)
    check_batches("batches", batches)
    parts, state, means = shards.copied(Parts.of(model), mesh), None, Means()
    measure = _compiled_with(compiler_options, _measure)
    for batch in batches:
        result, _ = measure(loss, mesh, False, parts, shards.split(batch, mesh), None, shards.split(state, mesh))
        state = result.state
        means.add(result)
    if not means.count:
        raise ValueError("There is nothing to evaluate: no batches came, or every count is 0.")
    return means.result()


class Means:
    """Running means, in float64, of a loss and its metrics."""

    def __init__(self) -> None:
        self.totals: dict[str, float] = {}
        self.count = 0.0

    def add(self, result: Loss) -> None:
        count = float(result.count)
        self.count += count
        for name, mean in {"loss": result.mean, **(result.metrics or {})}.items():
            self.totals[name] = self.totals.get(name, 0.0) + (count and count * float(mean))

    def result(self) -> dict[str, float]:
        return {name: total / (self.count or 1) for name, total in self.totals.items()}


def check_batches(name: str, batches: Any) -> None:
    if hasattr(batches, "shape") or isinstance(batches, dict | str):
        raise TypeError(
            f"{name} must give one batch at a time, but is a {type(batches).__name__}. For one, use [batch]."
        )
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"{name} must be a list or another iterable of batches, but is {shown(batches)}.")


def _check_setting(loss: LossFunction, mesh: Mesh | None) -> None:
    check_signature("loss", loss, "model", "batch", "key", optional=["state"])
    if not isinstance(mesh, Mesh | None):
        raise TypeError(f'mesh must be a Mesh, as from jax.make_mesh((devices,), ("rows",)), but is {shown(mesh)}.')


def _compiled_with(options: CompilerOptions | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """`_update` or `_measure` under a `jit` of its own, since only the outermost may have options."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"compiler_options must be a dict, such as jaxrnn.cuda_graph_options(), but is {options!r}.")
    return jax.jit(function, static_argnums=(0, 1, 2), compiler_options=dict(options)) if options else function


@functools.partial(jax.jit, static_argnames=("loss", "optimizer", "mesh"))
def _update(
    loss: LossFunction, optimizer: optax.GradientTransformation, mesh: Mesh | None, train: TrainState, batch: PyTree
) -> tuple[TrainState, Loss]:
    import optax

    key, params = jax.random.fold_in(train.key, train.step), train.parts.params
    result, gradients = _measure(loss, mesh, True, train.parts, batch, key, train.state)
    gradients = jax.tree.map(jnp.conj, gradients)
    updates, optimizer_state = optax.with_extra_args_support(optimizer).update(
        gradients, train.optimizer_state, params, value=result.mean
    )
    parts = train.parts.replace(params=optax.apply_updates(params, updates))
    # In float32 this is the sum that clipping takes too, and the compiler computes it once.
    norm = optax.tree.norm([g if g.dtype.kind == "c" else g.astype("float32") for g in jax.tree.leaves(gradients)])
    train = train.replace(parts=parts, optimizer_state=optimizer_state, step=train.step + 1, state=result.state)
    return train, result._replace(state=None, metrics={**result.metrics, "gradient_norm": norm})


@functools.partial(jax.jit, static_argnames=("loss", "mesh", "differentiate"))
def _measure(
    loss: LossFunction, mesh: Mesh | None, differentiate: bool, parts: Parts, batch: PyTree, key: Any, state: PyTree
) -> tuple[Loss, PyTree]:
    """The loss of the whole batch, and its gradient if asked."""

    def on_shard(parts: Parts, key: Any, batch: PyTree, state: PyTree) -> tuple[PyTree, jax.Array, PyTree]:
        def objective(params: PyTree) -> tuple[jax.Array, Loss]:
            result = _call(loss, parts.replace(params=params).joined(), batch, key, state, mesh is not None)
            return result.mean, result

        if differentiate:
            gradients, result = _gradient(objective, parts.params, all(map(jnp.size, jax.tree.leaves(batch))))
        else:
            gradients, result = None, objective(parts.params)[1]
        return (result.mean, result.metrics, gradients), result.count, result.state

    (mean, metrics, gradients), count, state = shards.averaged(on_shard, mesh, parts, key, batch, state)
    return Loss(mean, count, state, metrics), gradients


def _gradient(objective: Callable[[PyTree], tuple[jax.Array, Loss]], params: PyTree, is_needed: bool) -> Any:
    """`jax.grad`, which would return zeros without a word if the loss never read the weights."""
    tangents = []

    @jax.custom_jvp
    def watched(mean: jax.Array) -> jax.Array:
        return mean

    @watched.defjvp
    def _(primals: Any, given: Any) -> Any:  # JAX calls this only for a value that depends on the weights
        tangents.append(given)
        return primals[0], given[0]

    def watching(params: PyTree) -> tuple[jax.Array, Loss]:
        mean, result = objective(params)
        return watched(mean), result

    returned = jax.grad(watching, has_aux=True)(params)
    if is_needed and not tangents:
        raise ValueError(
            "The loss does not depend on any weight of the model that it is given, so nothing would be trained. "
            "Use its first argument, not a model from outside it, and no argmax or comparison on the way."
        )
    return returned


def _call(loss: LossFunction, model: PyTree, batch: PyTree, key: Any, state: PyTree, needs_count: bool) -> Loss:
    takes_state = "state" in inspect.signature(loss).parameters
    returned = loss(model, batch, key, **({"state": state} if takes_state else {}))
    mean, count, state, metrics = returned if isinstance(returned, Loss) else Loss(returned)
    for name, value in {"the loss": mean, "count": 0 if count is None else count, **(metrics or {})}.items():
        if isinstance(value, tuple | list | dict | None) or jnp.ndim(value):
            raise TypeError(
                f"loss must return a scalar, or a jaxrnn.training.Loss(mean, count, state, metrics) of scalars, but "
                f"{name} is {jax.tree.map(lambda leaf: f'shape {jnp.shape(leaf)}', value)}."
            )
    if state is not None and not takes_state:
        raise TypeError("loss returns a state but cannot be given it. Declare loss(model, batch, key, state).")
    if count is None:
        if needs_count:
            raise TypeError(
                "With a mesh, loss must return jaxrnn.training.Loss(mean, count), since shards hold unequal numbers "
                "of real steps and are weighted by them."
            )
        count = next((len(leaf) for leaf in jax.tree.leaves(batch) if jnp.ndim(leaf)), 1)
    metrics = {name: jnp.asarray(value, float) for name, value in (metrics or {}).items()}
    return Loss(mean, jnp.asarray(count, float), state, metrics)
