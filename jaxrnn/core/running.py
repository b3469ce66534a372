"""The entry points: run a layer over sequences, for one step, or down to one vector."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
from jax.typing import ArrayLike

from jaxrnn import masks
from jaxrnn.backends import parallel
from jaxrnn.cell import Cell, PyTree, check_layer
from jaxrnn.checks import check_size, check_switch
from jaxrnn.core import arguments, lowering, primitive, sharding, tracing
from jaxrnn.core.arguments import Given
from jaxrnn.core.course import Course
from jaxrnn.core.layout import find_layout
from jaxrnn.core.walk import Leaf, Walk
from jaxrnn.plan import direct, stages
from jaxrnn.plan.loop import Loop, Operands, Results

Backend = Literal["auto", "kernel", "scan", "parallel", "reference"]


class Options(NamedTuple):
    """The arguments that are fixed at compile time."""

    reverse: bool = False
    time_major: bool = False
    backend: Backend = "auto"
    checkpoint: bool | int = False
    last: bool = False
    timed: bool = True


def scan(
    layer: Cell,
    xs: PyTree,
    *,
    state: PyTree = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    context: PyTree = None,
    reverse: bool = False,
    time_major: bool = False,
    key: jax.Array | None = None,
    backend: Backend = "auto",
    checkpoint: bool | int = False,
) -> tuple[PyTree, PyTree]:
    """Runs `layer` over sequences, and returns `(final_state, outputs)`.

    Values and gradients are what you would get by ending each row at its length, cutting it before
    each reset, deleting its masked steps, and running every piece alone.

    Args:
        xs: [*batch, time, *features], or [time, *batch, *features] with `time_major`.
        state: the state to start from, leading with [*batch]; by default the layer's initial state.
        lengths: [*batch], the steps of each row that count.
        mask: the leading axes of `xs`. Where it is false, the state is held and the output is zero.
        resets: the leading axes of `xs`. Where it is true, a new piece begins from the initial state.
        context: what is constant for a row, leading with [*batch], for the layers that declare it.
        reverse: reads the pieces from last to first, each from its end.
        key: turns on dropout and other random draws.
        backend: "kernel", "scan", "parallel", "reference", or "auto" for the fastest that is right.
        checkpoint: a gradient keeps only the state between blocks of about sqrt(time) steps, or of this
            many, and runs each block again.

    >>> cell = jaxrnn.GRU.init(jax.random.key(0), 3, 8)
    >>> state, ys = jaxrnn.scan(cell, jnp.ones((2, 5, 3)), lengths=jnp.array([5, 2]))
    >>> bool((ys[1, 1] == state[1]).all()), bool(ys[1, 2:].any())
    (True, False)
    """
    given = Given(xs, state, lengths, mask, resets, context, key)
    return _call(layer, given, checked_options(reverse, time_major, backend, checkpoint))


def step(
    layer: Cell,
    x: PyTree,
    *,
    state: PyTree = None,
    mask: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    context: PyTree = None,
    key: jax.Array | None = None,
) -> tuple[PyTree, PyTree]:
    """One step of `scan`: `x` is [*batch, *features], and `mask` and `resets` are [*batch].

    >>> cell = jaxrnn.GRU.init(jax.random.key(0), 3, 8)
    >>> state, y = jaxrnn.step(cell, jnp.ones(3))
    >>> jaxrnn.step(cell, jnp.ones(3), state=state)[1].shape
    (8,)
    """
    return _call(layer, Given(x, state, None, mask, resets, context, key), ONE_STEP)


ONE_STEP = Options(backend="reference", timed=False)


def encode(layer: Cell, xs: PyTree, **options: Any) -> PyTree:
    """One vector for each sequence, [*batch, *features]. Takes the options of `scan` except `resets`.

    It is the last recurrent layer's output at the last step that it reads (each direction's own,
    merged; zeros for length 0), passed through the stateless layers behind it.

    >>> model = jaxrnn.Stack.init(jax.random.key(0), jaxrnn.GRU, 3, (8,), bidirectional=True)
    >>> jaxrnn.encode(model, jnp.ones((2, 5, 3)), lengths=jnp.array([5, 2])).shape
    (2, 16)
    """
    given, fixed = sort_options("encode", xs, options)
    if given.resets is not None:
        raise ValueError("encode gives one vector for each row, so it takes no resets. Put each piece in its own row.")
    return _call(layer, given, fixed._replace(last=True))


def initial_state(layer: Cell, batch_shape: int | Sequence[int] = ()) -> PyTree:
    """The layer's initial state, repeated along `batch_shape`.

    >>> jaxrnn.initial_state(jaxrnn.LSTM.init(jax.random.key(0), 3, 8), (2,)).h.shape
    (2, 8)
    """
    check_layer(layer, "layer")
    sizes = batch_shape if isinstance(batch_shape, Sequence) else (batch_shape,)
    return arguments.starting_state(layer, tuple(check_size("Each size in batch_shape", size) for size in sizes))


def checked_options(
    reverse: bool = False, time_major: bool = False, backend: Backend = "auto", checkpoint: bool | int = False
) -> Options:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(map(repr, get_args(Backend)))}, but is {backend!r}.")
    if not isinstance(checkpoint, int) or checkpoint < 0:
        raise ValueError(f"checkpoint must be True, False or the number of steps in a block, but is {checkpoint!r}.")
    return Options(check_switch("reverse", reverse), check_switch("time_major", time_major), backend, checkpoint)


def sort_options(name: str, xs: PyTree, options: dict[str, Any]) -> tuple[Given, Options]:
    """Parts the keyword arguments of `scan` into arrays and what is fixed at compile time."""
    arrays, fixed = Given._fields[1:], Options._fields[:-2]
    for unknown in sorted(options.keys() - {*arrays, *fixed}):
        raise TypeError(f"{name} has no option {unknown!r}; it takes {', '.join((*arrays, *fixed))}.")
    given = Given(xs, **{option: options[option] for option in arrays if option in options})
    return given, checked_options(**{option: options[option] for option in fixed if option in options})


def _call(layer: Cell, given: Given, options: Options) -> Any:
    given = arguments.check_values(layer, given, options.timed, options.time_major)
    try:
        if jax.debug_nans.value or jax.debug_infs.value:
            given = arguments.with_zero_padding(layer, given, options.timed, options.time_major)
        return _compiled(layer, given, options)
    except TypeError:
        arguments.check_kinds(layer, given)  # jit refuses a leaf that is no array before the checks inside it can
        raise


def run(layer: Cell, given: Given, options: Options, leaf: Leaf) -> Any:
    """What `scan`, `step` and `encode` trace, with `leaf` running each layer."""
    check_layer(layer, "layer")
    layout = find_layout(layer, given.xs, options.timed, options.time_major)
    walker = Walk(leaf, options.checkpoint) if options.timed else leaf

    def walk(layer: Cell, state: PyTree, xs: PyTree, course: Course) -> tuple[PyTree, PyTree]:
        return walker("layer", layer, state, xs, course, options.last)

    def whole(layer: Cell, given: Given, walk: sharding.Walker) -> tuple[PyTree, PyTree]:
        state, xs, course, valid = arguments.normalised(layer, given, layout, options.reverse)
        state, ys = walk(layer, state, xs, course)
        if valid is not None:
            state, ys = jax.tree.map(functools.partial(masks.spoil, valid), (state, ys))
        outputs = (lambda y: layout.rows_out(y[:, 0])) if options.last else layout.steps_out
        return jax.tree.map(layout.rows_out, state), jax.tree.map(outputs, ys)

    results = sharding.run_sharded(whole, layer, given, layout, walk, options.last)
    return results[1] if options.last else results


@functools.partial(jax.jit, static_argnames="options")
def _compiled(layer: Cell, given: Given, options: Options) -> Any:
    return run(layer, given, options, lambda _, *rest: _run_leaf(*rest, options.backend))


@functools.partial(jax.jit, static_argnames=("last", "backend"))  # so that equal layers are traced and lowered once
def _run_leaf(layer: Cell, state: PyTree, xs: PyTree, course: Course, last: bool, backend: Backend) -> Any:
    return tracing.run_cell(layer, state, xs, course, functools.partial(_run_loop, backend=backend), last)


def _run_loop(loop: Loop, operands: Operands, backend: Backend) -> Results:
    if backend == "reference" or not loop.reads.state:
        return direct.run(loop, operands, guard=True)
    if backend == "parallel" and (reason := stages.obstacle(loop) or parallel.obstacle(loop)):
        raise lowering.refusal(reason, backend)
    if reason := stages.obstacle(loop):
        if backend == "kernel":
            raise lowering.refusal(reason)
        return direct.run(loop, operands, guard=True)
    return primitive.run(loop, operands, backend)
