"""Cells built at random from the operations that users write, to compare the back ends with the definition."""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies
from jax import lax
from support import assert_close, total, widened

import jaxrnn

SOAK = bool(os.environ.get("JAXRNN_SOAK"))
WIDTHS = (1, 2, 3, 7, 8, 12, 17, 40)
CONSTANT = np.linspace(-1, 1, max(WIDTHS), dtype=np.float32)


@jax.custom_vjp
def halved_gradient(x):
    return x


halved_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / 2,))


@jax.custom_jvp
def wrong_slope(x):
    return jnp.sin(x)


wrong_slope.defjvp(lambda primals, tangents: (wrong_slope(*primals), 0.3 * tangents[0]))


def fit(x, width):
    """`x` cut or repeated to `width`."""
    return jnp.concatenate([x] * -(-width // len(x)))[:width] if len(x) > 1 else jnp.broadcast_to(x, (width,))


def normalised(x):
    return (x - x.mean()) * lax.rsqrt(x.var() + 0.5)


# Each takes two earlier values of one width, and the tools of `Run`.
SUPPORTED = {
    "add": lambda a, b, run: a + b,
    "subtract": lambda a, b, run: a - 0.5 * b,
    "multiply": lambda a, b, run: a * jnp.tanh(b),
    "divide": lambda a, b, run: a / (1 + b**2),
    "gate": lambda a, b, run: a * jax.nn.sigmoid(b),
    "maximum": lambda a, b, run: jnp.maximum(a, 0.1 - 0.7 * b),
    "clip": lambda a, b, run: jnp.clip(a, -0.43, 0.61),
    "where": lambda a, b, run: jnp.where((a > 0.123) & ~(b < -0.317), a, -b),
    "relu": lambda a, b, run: jax.nn.relu(a + 0.013),
    "elu": lambda a, b, run: jax.nn.elu(a),
    "gelu": lambda a, b, run: jax.nn.gelu(a) + jax.nn.gelu(b, approximate=False),
    "softplus": lambda a, b, run: jax.nn.softplus(a) + jax.nn.log_sigmoid(b),
    "roots": lambda a, b, run: jnp.sqrt(1 + a * a) - jnp.log(1 + jnp.abs(b + 0.017)),
    "powers": lambda a, b, run: jnp.tanh(a) ** 3 + (2 + jnp.cos(b)) ** -2 + (2 + jnp.sin(a)) ** 0.3,
    "softmax": lambda a, b, run: jax.nn.softmax(a),
    "normalise": lambda a, b, run: normalised(a),
    "largest": lambda a, b, run: b + (a + run.weight(len(a))).max(),
    "inner": lambda a, b, run: jnp.tanh(a @ b)[None],
    "right matmul": lambda a, b, run: a @ run.weight(len(a), run.width),
    "left matmul": lambda a, b, run: run.weight(run.width, len(a)) @ a,
    "tied matmul": lambda a, b, run: jnp.tanh(a @ run.weight(len(a), run.width)) @ run.weight(len(a), run.width).T,
    "weight": lambda a, b, run: a * run.weight(len(a)) + run.weight(),
    "derived weight": lambda a, b, run: a * jax.nn.sigmoid(run.weight(len(a))),
    "constant": lambda a, b, run: a + CONSTANT[: len(a)],
    "join": lambda a, b, run: fit(jnp.concatenate([a[1:], b]), run.width),
    "reverse": lambda a, b, run: a[::-1] + b,
    "stride": lambda a, b, run: a[::2],
    "roll": lambda a, b, run: jnp.roll(a, 1) - b,
    "pad": lambda a, b, run: jnp.pad(a, (2, 1), constant_values=0.3)[: run.width],
    "columns": lambda a, b, run: jnp.tanh(jnp.outer(a, fit(b, run.width))).mean(0),
    "rows": lambda a, b, run: jnp.sin(a[:, None] + fit(b, run.width)[None]).mean(1),
    "stack": lambda a, b, run: jnp.stack([a, b], 1).reshape(-1)[: run.width],
    "attend": lambda a, b, run: jax.nn.softmax(run.memory @ fit(a, 9)) @ run.memory,
    "noise": lambda a, b, run: a * jax.random.uniform(run.key, a.shape),
    "stop gradient": lambda a, b, run: a + lax.stop_gradient(b),
    "custom rules": lambda a, b, run: halved_gradient(a) + wrong_slope(b),
    "checkpoint": lambda a, b, run: jax.checkpoint(jnp.tanh)(a),
}
UNSUPPORTED = {
    "cumsum": lambda a, b, run: jnp.cumsum(a) / len(a),
    "cond": lambda a, b, run: lax.cond(a[0] > 0.123, jnp.sin, jnp.tanh, b),
    "inner loop": lambda a, b, run: lax.fori_loop(0, 2, lambda _, v: jnp.tanh(v * run.weight(len(a))), a),
}
OPERATIONS = SUPPORTED | UNSUPPORTED


class Run:
    """What an operation may use. Weights of one shape are shared, and those never asked for are unused."""

    def __init__(self, params, memory, key):
        self.params, self.memory, self.key, self.width = params, memory, key, 1

    def weight(self, *shape):
        return self.params[str(shape)]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Indices count back from the newest value, and wrap round."""

    input_width: int
    state_widths: tuple
    operations: tuple  # of (name, first operand, second operand, width)
    state_sources: tuple
    output_sources: tuple
    counts: bool  # whether the state also has an integer counter

    def start(self, params):
        counter = (jnp.int32(0),) if self.counts else ()
        return tuple(jnp.full(width, params["()"]) for width in self.state_widths), counter

    def step(self, params, state, x, *, context, key):
        return self.apply(Run(params, context, key), state, x)

    def apply(self, run, state, x):
        parts, counter = state
        values = [x + sum(count.astype(x.dtype) / 8 for count in counter), *parts]

        def pick(index):
            return values[-1 - index % len(values)]

        for name, first, second, run.width in self.operations:
            values.append(OPERATIONS[name](pick(first), fit(pick(second), len(pick(first))), run))
        # A part that comes from an input or from the old state is passed on as it is.
        new = [pick(index) for index in self.state_sources]
        new = [v if any(v is old for old in values[: 1 + len(parts)]) else jnp.tanh(v) for v in new]
        new_state = tuple(map(fit, new, self.state_widths)), tuple(count + 1 for count in counter)
        return new_state, tuple(map(pick, self.output_sources))

    def cell(self, rng):
        shapes = {(), (5, 4)}

        class Recording(Run):
            def weight(self, *shape):
                shapes.add(shape)
                return jnp.zeros(shape)

        def record():
            run = Recording(None, jnp.zeros((5, 9)), jax.random.key(0))
            return self.apply(run, self.start({"()": 0.0}), jnp.zeros(self.input_width))

        jax.eval_shape(record)
        params = {str(s): np.float32(rng.standard_normal(s) / np.sqrt(max((1, *s)))) for s in sorted(shapes)}
        return jaxrnn.as_cell(self.step, params, self.start)

    @property
    def is_supported(self):
        return not self.counts and all(name in SUPPORTED for name, *_ in self.operations)


def draw_recipe(rng):
    def width():
        return int(rng.choice(WIDTHS))

    def index():
        return int(rng.geometric(0.4)) - 1

    names = list(OPERATIONS if rng.random() < 0.15 else SUPPORTED) + ["right matmul", "left matmul", "add"] * 4
    operations = tuple((str(rng.choice(names)), index(), 2 * index(), width()) for _ in range(rng.integers(2, 11)))
    parts = range(rng.integers(1, 4))
    sources = tuple(index() for _ in parts), tuple(index() for _ in range(rng.integers(1, 3)))
    return Recipe(width(), tuple(width() for _ in parts), operations, *sources, counts=bool(rng.random() < 0.05))


seeds = strategies.integers(0, 2**32 - 1)


def compare(recipe, rng, backends=("auto",), batch=None, steps=None):
    """Values and gradients agree with the definition, on a batch with random options and NaN in its padding."""
    batch, steps = batch or int(rng.choice([1, 2, 5, 13, 60])), steps or int(rng.choice([1, 4, 11]))
    cell, time_major = recipe.cell(rng), bool(rng.random() < 0.5)
    xs = rng.standard_normal((batch, steps, recipe.input_width), np.float32)
    memory = rng.standard_normal((batch, 5, 9), np.float32)
    timed = {name: rng.random((batch, steps)) < share for name, share in (("mask", 0.7), ("resets", 0.2))}
    timed = {name: flags for name, flags in timed.items() if rng.random() < 0.5}
    options = {"reverse": bool(rng.random() < 0.5), "time_major": time_major, "key": jax.random.key(0)}
    if rng.random() < 0.5:
        options["lengths"] = rng.integers(0, steps + 1, batch)
        xs[np.arange(steps) >= options["lengths"][:, None]] = np.nan
    xs[~timed.get("mask", np.ones((batch, steps), bool))] = np.nan
    xs, timed = jax.tree.map(lambda array: array.swapaxes(0, 1) if time_major else array, (xs, timed))

    def results(backend):
        def loss(cell, xs, memory):
            state, ys = jaxrnn.scan(cell, xs, context=memory, backend=backend, **timed, **options)
            return total((state[0], ys)), (state, ys)

        return widened(jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(cell, xs, memory))

    expected = results("reference")
    scales = jax.tree.map(lambda array: 1 + np.abs(array).max(), expected)
    for backend in backends:
        actual = results("kernel" if backend == "auto" and recipe.is_supported else backend)
        assert_close(*(jax.tree.map(np.divide, tree, scales) for tree in (actual, expected)), tolerance=2e-4)
