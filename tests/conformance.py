"""Drawing a problem for a catalogue entry, and checking `scan`'s values and gradients on it against the oracle."""

import functools
import math
import operator

import jax
import numpy as np
import oracles
from support import assert_close, is_inexact, random_like, widened

import jaxrnn

OPTIONS = ("state", "lengths", "mask", "resets")

# Each row is a corner of the rule. "." is read, "R" is read after a reset, "_" is masked, "r" is masked and
# has a reset, and "|" ends the row.
CORNERS = ("......|", "|.R....", "R.R.R|R", "_.r_..|", "._.r|.R", "__r___|", "r..RR_|", ".|R._..")
ROWS, STEPS = len(CORNERS), 6


def corner_flags():
    marks = np.array([list(row.replace("|", "")) for row in CORNERS])
    lengths = np.array([row.index("|") for row in CORNERS], np.int32)
    return {"lengths": lengths, "mask": np.isin(marks, [".", "R"]), "resets": np.isin(marks, ["R", "r"])}


def read_steps(problem):
    read = problem.get("mask", True) & np.ones(jax.tree.leaves(problem["xs"])[0].shape[:2], bool)
    return read & (np.arange(read.shape[1]) < problem["lengths"][:, None]) if "lengths" in problem else read


def draw_problem(entry, options=OPTIONS, flags=None):
    """Arguments for `scan` that lead with [batch, time], with NaN, infinity or a bad id wherever no step is read."""
    rng = np.random.default_rng(0)
    flags = corner_flags() if flags is None else flags
    rows, steps = flags["mask"].shape
    problem = {name: flags[name] for name in options if name != "state"}
    problem |= {"xs": entry.inputs(rng, rows, steps), "context": entry.context and entry.context(rng, rows)}
    if "state" in options:  # one that the layer can reach, since not every array is a valid state
        state, _ = oracles.scan(entry.layer, entry.inputs(rng, rows, 2), context=problem["context"])
        problem["state"] = jax.tree.map(lambda a: a.astype(jax.dtypes.canonicalize_dtype(a.dtype)), state)
    unread = ~read_steps(problem)
    for leaf in jax.tree.leaves(problem["xs"]):
        leaf[unread] = rng.choice([np.nan, np.inf] if is_inexact(leaf) else [-1, 10**6], leaf[unread].shape)
    return problem


@functools.partial(jax.jit, static_argnames=("batch", "reverse", "time_major", "backend", "checkpoint"))
def results_and_gradients(varied, fixed, cotangents, *, batch, reverse, time_major, backend, checkpoint):
    """Runs `scan` with the batch axes `batch` and the given layout. All arrays here lead with [batch, time]."""

    def rows_in(tree):
        return jax.tree.map(lambda a: a.reshape((*batch, *a.shape[1:])), tree)

    def rows_out(tree):
        return jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[len(batch) :]), tree)

    def time_moved(tree, source, target):
        return jax.tree.map(lambda a: jax.numpy.moveaxis(a, source, target), tree) if time_major else tree

    def loss(varied):
        given = varied | fixed
        layer, given = given.pop("layer"), rows_in(given)
        given |= {name: time_moved(given.get(name), len(batch), 0) for name in ("xs", "mask", "resets")}
        options = {"reverse": reverse, "time_major": time_major, "backend": backend, "checkpoint": checkpoint}
        state, ys = jaxrnn.scan(layer, **given, **options)
        results = rows_out((state, time_moved(ys, 0, len(batch))))
        return dot(results, cotangents), results

    return jax.grad(loss, has_aux=True, allow_int=True)(varied)[::-1]


def dot(first, second):
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return sum((a * b).sum().real for a, b in pairs if is_inexact(a))


def check(layer, problem, *, backend, reverse=False, time_major=False, batch=None, checkpoint=False, run=operator.call):
    """Values must equal the oracle's, and each array's gradient its finite differences."""
    rng = np.random.default_rng(1)
    fixed = {name: problem[name] for name in ("lengths", "mask", "resets") if name in problem}
    varied = {"layer": layer} | {name: value for name, value in problem.items() if name not in fixed}
    expected = oracles.scan(**varied, **fixed, reverse=reverse)
    cotangents = jax.tree.map(lambda a: a.astype(jax.dtypes.canonicalize_dtype(a.dtype)), random_like(expected, rng))
    read = read_steps(problem)
    layout = {"batch": read.shape[:1] if batch is None else batch, "reverse": reverse, "time_major": time_major}
    function = functools.partial(results_and_gradients, **layout, backend=backend, checkpoint=checkpoint)
    results, gradients = jax.device_get(run(function, varied, fixed, cotangents))

    assert_close(results, expected)
    for leaf in filter(is_inexact, jax.tree.leaves((results[1], gradients["xs"]))):
        assert not leaf[~read].any(), "outputs and input gradients are exactly zero where no step is read"

    points, structure = jax.tree.flatten(widened(varied))
    for index, (path, gradient) in enumerate(jax.tree.leaves_with_path(gradients)):
        if not is_inexact(gradient):
            continue

        def loss(leaf, index=index):
            moved = structure.unflatten([*points[:index], leaf, *points[index + 1 :]])
            return dot(oracles.scan(**moved, **fixed, reverse=reverse), cotangents)

        direction = random_like(points[index], rng)
        error = dot(gradient, direction) - oracles.slope(loss, points[index], direction)
        assert abs(error) < 1e-4 * (1 + np.linalg.norm(gradient)), f"gradient of {jax.tree_util.keystr(path)}"
