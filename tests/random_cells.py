"""Cells built at random, and random ways to run them. `comparison.py` checks the back ends on these."""

import dataclasses
import math
import os

import jax
import jax.numpy as jnp
import numpy as np
from random_operations import COMMON, MEMORY, OPERATIONS, SELF_CONTAINED, SUPPORTED, TABLE_SIZE, UNSUPPORTED, Tools, fit

import jaxrnn

SOAK = bool(os.environ.get("JAXRNN_SOAK"))
WIDTHS = (1, 2, 3, 7, 8, 12, 17, 40)
BUNDLE = 12  # cells that run side by side as one, and so share the cost of setting up a loop


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A cell. It has a list of values: the input, the parts of the state, and the result of each operation.

    An index counts back from the newest value, and wraps round.
    """

    operations: tuple  # of (name, first operand, second operand, width)
    state: tuple = (((12,), 0),)  # of (shape, source)
    outputs: tuple = (("vector", 0),)  # of (kind, source)
    extra: str | None = None  # one more part of the state: a "flag", or an integer "counter"
    linear: bool = False  # whether the state is left out of the operations, and is only scaled and shifted
    closes_over: bool = False  # whether the step has its weights from outside, as tracers
    seed: int = 0

    def start(self, weight):
        """The first part is learned."""
        parts = [np.full(shape, 0.25, weight().dtype) for shape, _ in self.state]
        extra = {None: (), "flag": (np.True_,), "counter": (np.int32(0),)}[self.extra]
        return (parts[0] + weight(), *parts[1:]), extra

    def step(self, tools, state, x):
        parts, extra = state
        given = [x + extra[0].astype(x.dtype) / 8 if extra else x, *(part.reshape(-1) for part in parts)]
        values = given[:1] if self.linear else list(given)

        def pick(index):
            return values[-1 - index % len(values)]

        tools.rng = np.random.default_rng(self.seed)
        for name, first, second, tools.width in self.operations:
            values.append(OPERATIONS[name](pick(first), fit(pick(second), len(pick(first))), tools))

        def renewed(part, source):
            value = fit(pick(source), part.size).reshape(part.shape)
            if self.linear:
                twin = next(other for other in parts if other.shape == part.shape)
                return jax.nn.sigmoid(value) * part + (value if twin is part else value - twin / 2)
            return value if any(pick(source) is old for old in given) else jnp.tanh(value)  # passed on, or swapped

        new = tuple(renewed(part, source) for part, (_, source) in zip(parts, self.state, strict=True))
        if self.linear:
            values += [given[1], jnp.tanh(new[-1]).reshape(-1)]
        extra = tuple(old + 1 if self.extra == "counter" else old ^ (pick(0)[0] > 0.123) for old in extra)
        return (new, extra), tuple(OUTPUTS[kind](pick(source), tools) for kind, source in self.outputs)

    def weights(self, input_width, dtype):
        """By shape, as text. One is never used."""
        shapes = {(), (5, 4)}

        def weight(*shape):
            shapes.add(shape)
            return np.zeros(shape, dtype)

        def run(state, x, memory, token):
            self.step(Tools(lambda *shape: jnp.asarray(weight(*shape)), memory, token, jax.random.key(0)), state, x)

        jax.eval_shape(run, self.start(weight), np.zeros(input_width, dtype), np.zeros(MEMORY, dtype), np.int32(0))
        rng = np.random.default_rng(self.seed)
        weights = {str(s): np.array(rng.standard_normal(s) / math.sqrt(max((1, *s))), dtype) for s in sorted(shapes)}
        return {name: weight * np.inf if name.endswith(f", {BROKEN})") else weight for name, weight in weights.items()}


BROKEN = 11  # a weight with this many columns is infinite
OUTPUTS = {
    "vector": lambda value, _: value,
    "scalar": lambda value, _: value[0],
    "flags": lambda value, _: value > 0.123,
    "weight": lambda _, tools: tools.weight(),
    "literal": lambda value, _: 1.5,
    # The loss ignores these. Those of the last two kinds have no finite derivative, and are not compared either.
    "unused": lambda value, _: value,
    "singular": lambda value, tools: _pick(tools.rng, [*SELF_CONTAINED.values()])(
        jnp.sqrt(value - value), value, tools
    ),
    "infinite": lambda value, tools: value @ tools.weight(len(value), BROKEN),
}


@dataclasses.dataclass(frozen=True)
class Trial:
    """Cells that run side by side on one input, and how they are run."""

    recipes: tuple
    input_width: int = 12
    batch: tuple = (5,)
    steps: int = 4
    given: tuple = ("lengths", "mask", "resets")  # which of these, and of "state", `scan` gets
    reverse: bool = False
    time_major: bool = False
    checkpoint: bool | int = False
    encodes: bool = False  # whether `encode` takes the place of `scan`
    uses_state: bool = True  # whether the loss depends on the final state
    varied: tuple = ("weights", "xs", "state", "memory")  # what the gradient is taken for
    wrapper: str | None = None  # "vmap" over the weights, or "shard_map"
    compiled: bool = False  # whether XLA runs everything, or NumPy all but the kernels
    hurried: bool = False  # whether LLVM makes the kernels' machine code at level 0, in an eighth of the time
    seed: int = 0

    replace = dataclasses.replace

    def uses(self, *names):
        return any(name in names for recipe in self.recipes for name, *_ in recipe.operations)

    def arguments(self, dtype):
        """The arrays that have a gradient, and the others. The padding holds NaN."""
        rng, leading = np.random.default_rng(self.seed), (*self.batch, self.steps)
        flags = {"lengths": rng.integers(0, self.steps + 1, self.batch, np.int32)}
        flags |= {"mask": rng.random(leading) < 0.7, "resets": rng.random(leading) < 0.2}
        flags = {name: flags[name] for name in self.given if name in flags}
        live = flags.get("mask", True) & (np.arange(self.steps) < flags.get("lengths", np.array(self.steps))[..., None])

        def normal(*shape):
            return np.array(rng.standard_normal(shape), dtype)

        def timed(array):
            return np.moveaxis(array, len(self.batch), 0) if self.time_major else array

        floats = {"xs": timed(np.where(live[..., None], normal(*leading, self.input_width), np.nan))}
        floats["weights"] = [recipe.weights(self.input_width, dtype) for recipe in self.recipes]
        floats["memory"] = normal(*self.batch, *MEMORY) if self.uses("attend", "from the context") else None
        floats["state"] = [tuple(normal(*self.batch, *shape) for shape, _ in recipe.state) for recipe in self.recipes]
        others = {name: array if name == "lengths" else timed(array) for name, array in flags.items()}
        others["tokens"] = timed(rng.integers(0, TABLE_SIZE, leading, np.int32)) if self.uses("look up") else None
        return floats, others

    def cell(self, weights):
        def getters(params):
            return [_getter(outer if inner is None else inner) for inner, outer in zip(params, weights, strict=True)]

        def start(params):
            return [recipe.start(weight) for recipe, weight in zip(self.recipes, getters(params), strict=True)]

        def step(params, states, x, *, context=None, key=None):
            tools = [Tools(weight, context, x[1], key) for weight in getters(params)]
            pairs = [recipe.step(*own, x[0]) for recipe, *own in zip(self.recipes, tools, states, strict=True)]
            return [state for state, _ in pairs], [outputs for _, outputs in pairs]

        params = [None if recipe.closes_over else own for recipe, own in zip(self.recipes, weights, strict=True)]
        return jaxrnn.as_cell(step, params, start, input_rank=(1, 0))

    def run(self, floats, others, backend):
        """The results that the loss depends on, and those that are only compared."""
        options = {name: array for name, array in others.items() if name != "tokens"}
        options |= {"reverse": self.reverse, "time_major": self.time_major, "checkpoint": self.checkpoint}
        options |= {"context": floats["memory"], "key": jax.random.key(0) if self.uses("noise") else None}
        cell, xs = self.cell(floats["weights"]), (floats["xs"], others["tokens"])
        if "state" in self.given:
            extras = [extra for _, extra in jaxrnn.initial_state(cell, self.batch)]
            options["state"] = list(zip(floats["state"], extras, strict=True))
        if self.encodes:
            states, ys = [], jaxrnn.encode(cell, xs, backend=backend, **options)
        else:
            states, ys = jaxrnn.scan(cell, xs, backend=backend, **options)

        def of_kinds(*kinds):
            pairs = zip(self.recipes, ys, strict=True)
            return [[y for y, (kind, _) in zip(own, r.outputs, strict=True) if kind in kinds] for r, own in pairs]

        used = of_kinds("vector", "scalar", "weight", "literal"), [parts for parts, _ in states if self.uses_state]
        return used, (of_kinds("flags", "unused"), states)


def _getter(weights):
    return lambda *shape: weights[str(shape)]


def _pick(rng, options):
    return options[rng.integers(len(options))]


def draw_recipe(rng, width, family, longest):
    """`family` is "supported", "unsupported" or "linear". Most values are `width` wide, as in real cells."""

    def any_width():
        return width if rng.random() < 0.7 else _pick(rng, WIDTHS)

    def recent():
        return int(rng.geometric(0.7)) - 1

    def anywhere():
        return int(rng.integers(12))

    def shape():
        return _pick(rng, [(any_width(),)] * 6 + [(), (2, 3)])

    names = [
        _pick(rng, list(COMMON if rng.random() < 0.35 else SUPPORTED)) for _ in range(rng.integers(2, longest + 1))
    ]
    extra = "flag" if family != "linear" and rng.random() < 0.05 else None
    if family == "unsupported" and rng.random() < 0.2:
        extra = "counter"
    elif family == "unsupported":
        names[rng.integers(len(names))] = _pick(rng, list(UNSUPPORTED))
    operations = tuple((name, recent(), anywhere(), any_width()) for name in names)
    # The last part of the state is what the first operation most often reads, and takes the result of the last.
    state = (*((shape(), anywhere()) for _ in range(_pick(rng, [0, 0, 0, 0, 0, 1, 1, 2]))), (shape(), recent()))
    outputs = [("vector", recent())] * (rng.random() < 0.8)
    outputs += [(_pick(rng, ["vector", *OUTPUTS]), anywhere()) for _ in range(_pick(rng, [0, 0, 1, 2]))]
    closes_over, seed = bool(rng.random() < 0.2), int(rng.integers(2**31))
    return Recipe(operations, state, tuple(outputs), extra, family == "linear", closes_over, seed)


def draw_trial(seed):
    rng = np.random.default_rng(seed)

    def some(names, chance):
        return tuple(name for name in names if rng.random() < chance)

    count, compiled = _pick(rng, [(BUNDLE, False)] * 12 + [(1, False)] * 3 + [(1, True)])
    width, family = _pick(rng, WIDTHS), _pick(rng, ["supported"] * 14 + ["unsupported", "linear"])
    recipes = tuple(draw_recipe(rng, width, family, 10 if count == 1 else 5) for _ in range(count))
    given = some(("lengths", "mask", "resets", "state"), 0.45)
    # The state carries the outputs of `encode`, and JAX multiplies a carried value's derivative even by zero.
    is_finite = not any(kind in ("singular", "infinite") for recipe in recipes for kind, _ in recipe.outputs)
    return Trial(
        recipes,
        width,
        batch=_pick(rng, [(), (1,), (2,), (5,), (13,), (60,), (2, 3), (3, 1, 2)]),
        steps=_pick(rng, [1, 2, 4, 4, 11, 11]),
        given=given,
        reverse=bool(rng.random() < 0.5),
        time_major=bool(rng.random() < 0.5),
        checkpoint=3 if count == 1 and rng.random() < 0.15 else False,
        encodes=is_finite and "resets" not in given and bool(rng.random() < 0.2),
        uses_state=bool(rng.random() < 0.7),
        varied=_pick(rng, [("weights", "xs")] * 4 + [("weights",), ("xs",)]) + some(("state", "memory"), 0.8),
        wrapper=_pick(rng, [None] * 4 + ["vmap", "shard_map" if compiled else None]) if count == 1 else None,
        compiled=compiled,
        hurried=count > 1 and bool(rng.random() < 0.9),
        seed=seed,
    )
