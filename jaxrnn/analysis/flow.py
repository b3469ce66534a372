"""The size of the gradient at each step, each step's part in the weight gradient, and the memory horizon."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn.analysis.tape import Tape, record
from jaxrnn.cell import PyTree
from jaxrnn.signatures import check_signature
from jaxrnn.weights import at_least_float32

Loss = Callable[[PyTree, PyTree], jax.Array]
ARRAYS = {"state", "lengths", "mask", "resets", "context", "key"}  # among the options of scan


class GradientFlow(NamedTuple):
    """Euclidean norms of a loss's gradient, step by step. The first four have the leading axes of `xs`."""

    state: jax.Array  # by the state after each step, of all layers together
    layers: dict[str, jax.Array]  # the same for each recurrent layer, by its path in the model
    input: jax.Array  # by each step's input; for ids, by what the layer that reads them returns
    lag: jax.Array  # the real steps of the row that are read after this one; -1 where this one is not real
    weight: jax.Array  # [time]: of each step's term in the weight gradient, summed over the rows
    share: jax.Array  # [time]: that term's component along the weight gradient, as a fraction of it


def gradient_flow(layer: jaxrnn.Cell, xs: PyTree, loss: Loss | None = None, **options: Any) -> GradientFlow:
    """How large the gradient of a loss is at each step of `jaxrnn.scan(layer, xs, **options)`.

    `loss(state, ys)` makes a scalar of what `scan` returns. The default is each row's last real output
    along one fixed direction of length 1, summed over the rows. Time and memory are linear in the length.
    It works in float32 or wider, and norms are right down to that type's smallest normal number, 1e-38.

    The quantities are those of Pascanu et al. (2013), "On the difficulty of training recurrent neural networks".

    >>> decay = jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, jnp.array(0.5), lambda w: 0.0, input_rank=0)
    >>> flow = jaxrnn.analysis.gradient_flow(decay, jnp.ones(3))
    >>> flow.state.tolist(), flow.weight.tolist(), flow.share.tolist()
    ([0.25, 0.5, 1.0], [0.0, 0.5, 1.5], [0.0, 0.25, 0.75])
    """

    def measure(tape: Tape) -> GradientFlow:
        states = {t.name: _norm(t.state_gradient, tape.lag.shape) for t in tape.tracks if _has_leaves(t.state_gradient)}
        total = tape.weight_gradient
        size = _norm(total, ())
        size = jnp.where(size == 0, 1, size)

        def compare(term: jaxrnn.Cell) -> tuple[jax.Array, jax.Array]:
            pairs = zip(_parts(term), _parts(total), strict=True)
            return _norm(term, ()), sum((jnp.vdot(a / size, b / size) for a, b in pairs), jnp.zeros(()))

        return GradientFlow(
            _norm(states, tape.lag.shape), states, _input_norm(tape), tape.lag, *tape.map_steps(compare)
        )

    return _analysed(measure, layer, xs, loss, options)


def step_gradients(layer: jaxrnn.Cell, xs: PyTree, loss: Loss | None = None, **options: Any) -> jaxrnn.Cell:
    """Each step's term in the weight gradient: a pytree like `layer` whose leaves lead with [time].

    Takes the arguments of `gradient_flow`. The terms add up to the gradient, less any part that reaches
    a weight through `initial_state`, which belongs to no step.

    >>> decay = jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, jnp.array(0.5), lambda w: 0.0, input_rank=0)
    >>> jaxrnn.analysis.step_gradients(decay, jnp.ones(3), lambda state, ys: state).params.tolist()
    [0.0, 0.5, 1.5]
    """
    return _analysed(lambda tape: tape.map_steps(lambda term: term), layer, xs, loss, options)


def memory_horizon(
    layer: jaxrnn.Cell, xs: PyTree, loss: Loss | None = None, *, threshold: float = 0.01, **options: Any
) -> jax.Array:
    """For each row, the most real steps back at which an input's gradient is at least `threshold` of the largest.

    Takes the arguments of `gradient_flow`, and returns [*batch]. For h' = w h + x it is log(threshold) / log(w),
    rounded down. A horizon of one less than the row's length says only that the row is too short to tell.

    >>> decay = jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, jnp.array(0.9), lambda w: 0.0, input_rank=0)
    >>> int(jaxrnn.analysis.memory_horizon(decay, jnp.ones(100)))
    43
    """
    if not isinstance(threshold, numbers.Real) or not 0 < float(threshold) <= 1:
        raise ValueError(
            f"threshold is a fraction of the largest gradient and must be in (0, 1], but is {threshold!r}."
        )

    def measure(tape: Tape) -> jax.Array:
        sizes = _input_norm(tape)
        largest = jnp.where(jnp.isfinite(sizes), sizes, 0).max(tape.time_axis, keepdims=True)
        has_faded = (sizes == 0) | (sizes < float(threshold) * largest)  # one that has overflowed has not
        return jnp.where(has_faded, 0, tape.lag).max(tape.time_axis, initial=0)

    return _analysed(measure, layer, xs, loss, options)


def _analysed(measure: Callable[[Tape], Any], layer: jaxrnn.Cell, xs: PyTree, loss: Loss | None, options: Any) -> Any:
    if loss is not None:
        check_signature("loss", loss, "state", "ys")
    jax.eval_shape(lambda: jaxrnn.scan(layer, xs, **options))  # for scan's own messages, on concrete values
    fixed = {name: value for name, value in options.items() if name not in ARRAYS}
    arrays = {name: value for name, value in options.items() if name in ARRAYS}
    for name in arrays.keys() & {"lengths", "mask", "resets"}:
        arrays[name] = None if arrays[name] is None else jnp.asarray(arrays[name])
    objective = _last_output if loss is None else functools.partial(_checked_loss, loss)

    @jax.jit  # anew for each call, since a cache could not see a change in what `loss` closes over
    def run(*arguments: PyTree) -> Any:
        layer, xs, arrays = jax.tree.map(at_least_float32, arguments)  # a float16 gradient is zero below 1e-7
        return measure(record(layer, xs, objective, arrays | fixed))

    return run(layer, xs, arrays)


def _checked_loss(loss: Loss, state: PyTree, ys: PyTree, lag: jax.Array) -> jax.Array:
    value = loss(state, ys)
    if getattr(value, "shape", None) != ():
        came = f"has shape {value.shape}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
        raise ValueError(f"loss(state, ys) must return a scalar array, but its result {came}. Sum it over the rows.")
    return value


def _last_output(state: PyTree, ys: PyTree, lag: jax.Array) -> jax.Array:
    """Along a random direction, since the plain sum of a normalised output or a softmax has no gradient."""
    parts = _parts(ys)
    if not parts:
        raise ValueError("The layer has no floating-point output to take a gradient of. Pass a loss(state, ys).")
    outputs = jnp.concatenate([part.reshape(*lag.shape, -1) for part in parts], axis=-1)
    last = jnp.where(lag[..., None] == 0, outputs, 0).sum(range(lag.ndim))
    direction = np.random.default_rng(0).standard_normal(len(last))
    return last @ jnp.asarray(direction / np.linalg.norm(direction) * np.sign(direction[0]), last.dtype)


def _input_norm(tape: Tape) -> jax.Array:
    on_ids = [(t.state_gradient, t.output_gradient) for t in tape.tracks if not _parts(t.reading.x)]
    return _norm((tape.input_gradient, on_ids), tape.lag.shape)


def _has_leaves(tree: PyTree) -> bool:
    return bool(jax.tree.leaves(tree))


def _parts(tree: PyTree) -> list[jax.Array]:
    """The real and imaginary parts of the leaves that have a derivative, in the widest type that is enabled."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.inexact)]
    return [part.astype(float) for a in leaves for part in ((a.real, a.imag) if jnp.iscomplexobj(a) else (a,))]


def _norm(tree: PyTree, leading: tuple[int, ...]) -> jax.Array:
    """Over all but the `leading` axes. Scaled first, since the square of 1e-30 is zero in float32."""
    flat = [abs(part).reshape(*leading, -1) for part in _parts(tree) if part.size]
    values = jnp.concatenate(flat, axis=-1) if flat else jnp.zeros((*leading, 1))
    largest = values.max(-1, keepdims=True)
    scale = jnp.where((largest > 0) & jnp.isfinite(largest), largest, 1)
    return scale[..., 0] * jnp.sqrt(jnp.square(values / scale).sum(-1))
