"""Comparing every back end with the definition on a trial of random cells, and shrinking a trial that fails.

A compiled trial runs as a user's program does. Any other is traced once for "reference" and once for "auto", and NumPy
evaluates the traces, with each loop replaced by the JAX code that its back end lowers it to.
"""

import collections
import dataclasses
import functools
from unittest import mock

import interpreter
import jax
import llvmlite.binding as llvm
import numpy as np
from support import random_like, widened

from jaxrnn.backends import cpu, parallel, scan, unrolled
from jaxrnn.backends.cpu import engine, target
from jaxrnn.core import lowering, primitive

# An error is measured against 1 + the largest magnitude in its array.
TOLERANCE = {np.float32: 5e-5, np.float64: 1e-10}
NUDGE, NUDGES = 2**-21, 12  # to find what rounding does, the inputs are changed by four float32 ulp, so many times


class Mismatch(AssertionError):
    pass


def differentiated(trial, backend):
    """A function from a trial's arguments to its results and to the gradient of a random weighted sum of them."""

    def run(floats, others):
        varied = {name: floats[name] for name in trial.varied}
        used, pull_back, rest = jax.vjp(lambda v: wrapped(floats | v, others), varied, has_aux=True)
        return {"values": (used, rest), "gradients": pull_back(random_like(used, np.random.default_rng(0)))}

    def wrapped(floats, others):
        plain = functools.partial(trial.run, backend=backend)
        if trial.wrapper == "vmap":
            pair = jax.tree.map(lambda weight: jax.numpy.stack([weight, weight / 2]), floats["weights"])
            return jax.vmap(lambda weights: plain(floats | {"weights": weights}, others))(pair)
        if trial.wrapper == "shard_map":
            specs = dict.fromkeys(("in_specs", "out_specs"), jax.P("copies"))
            mesh = jax.sharding.Mesh(jax.devices()[:1], "copies")
            return jax.shard_map(jax.vmap(plain), mesh=mesh, **specs)(
                *jax.tree.map(lambda a: a[None], (floats, others))
            )
        return plain(floats, others)

    return run


class Runs:
    """A trial's results on each back end, in one precision."""

    def __init__(self, trial, dtype):
        self.trial, self.arguments = trial, trial.arguments(dtype)
        self.traced = functools.cache(lambda name: jax.jit(differentiated(trial, name)).trace(*self.arguments))
        self.compiled = functools.cache(lambda name: self.traced(name).lower().compile())

    def results(self, backend, arguments=None):
        arguments = arguments or self.arguments
        if self.trial.compiled:
            return widened(self.compiled(backend)(*arguments))
        traced = self.traced("auto" if backend in ("scan", "unrolled") else backend)
        expansions = {primitive.loop_p.name: functools.partial(_lowered, backend)}
        arrays = interpreter.evaluate(traced.jaxpr, jax.tree.leaves(arguments), expansions)
        return widened(jax.tree.unflatten(jax.tree.structure(traced.out_info), arrays))

    def spreads(self):
        """How far each of the definition's results moves when the inputs change in their last bits."""
        rng, (floats, others), expected = np.random.default_rng(0), self.arguments, self.results("reference")

        def nudged(array):
            return np.array(array * (1 + NUDGE * rng.uniform(-1, 1, array.shape)), array.dtype)

        moved = [
            errors(self.results("reference", (jax.tree.map(nudged, floats), others)), expected) for _ in range(NUDGES)
        ]
        return {path: max(each[path] for each in moved) for path in moved[0]}


def _lowered(wanted, **params):
    """The JAX function that a loop is lowered to. "unrolled" is what "scan" is on an accelerator."""
    rule, backend = (lowering.portably, "scan") if wanted == "unrolled" else (lowering.for_cpu, wanted)
    with mock.patch.multiple(lowering, lowered=lambda run, *_: run, _context_obstacle=lambda *_: None):
        return rule(None, **params | {"backend": backend})


def errors(actual, expected):
    """For each array by its path. NaN and infinity, on either side, count as an infinite error."""

    def error(got, wanted):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if not (np.isfinite(got).all() and np.isfinite(wanted).all()):
            return np.inf
        return float(np.abs(got * 1.0 - wanted).max() / (1 + np.abs(wanted).max()))

    return {
        jax.tree_util.keystr(path): e for path, e in jax.tree.leaves_with_path(jax.tree.map(error, actual, expected))
    }


def compare(trial):
    """Raises `Mismatch`, or returns how many cells ran in what way.

    They count for a back end only if it was seen to run, and for the "kernel" only if it ran every loop of "auto".
    """
    runs, is_alone = Runs(trial, np.float32), len(trial.recipes) == 1
    ways = {"cells": True, "alone": is_alone, "compiled": trial.compiled, "hurried": trial.hurried}
    with _watched(cpu, "obstacle") as asked, _watched(cpu, "run") as ran, _hurry(trial.hurried):
        actual = {"auto": runs.results("auto")}
    ways["kernel"] = ran.call_count == asked.call_count > 0
    others = {"scan": scan} | ({"unrolled": unrolled} if is_alone and not trial.compiled else {})
    others |= {"parallel": parallel} if all(recipe.linear for recipe in trial.recipes) else {}
    for backend, module in others.items():
        with _watched(module, "run") as ran:
            actual[backend], ways[backend] = runs.results(backend), ran.called
    expected = runs.results("reference")
    for backend, results in actual.items():
        if large := _above_tolerance(results, expected, np.float32):
            _require_rounding(runs, backend, large)
            ways["rerun in float64"] = True
    return collections.Counter({way: len(trial.recipes) for way, holds in ways.items() if holds})


def _watched(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


def _hurry(is_wanted):
    engine.rejection(target.host())  # compiles the code that all kernels share, as usual
    create = llvm.Target.create_target_machine
    level = {"opt": 0} if is_wanted else {}
    return mock.patch.object(llvm.Target, create.__name__, lambda *args, **options: create(*args, **options | level))


def _require_rounding(runs, backend, large):
    """`large` errors are put down to rounding only if the definition itself moves a quarter as far when its inputs
    are nudged, and the back end agrees with it in float64."""
    spreads = runs.spreads()
    _refuse(backend, {path: error for path, error in large.items() if not error <= 4 * spreads[path] < np.inf}, 32)
    with jax.enable_x64():
        wide = Runs(runs.trial, np.float64)
        _refuse(backend, _above_tolerance(wide.results(backend), wide.results("reference"), np.float64), 64)


def _above_tolerance(actual, expected, dtype):
    return {path: error for path, error in errors(actual, expected).items() if error > TOLERANCE[dtype]}


def _refuse(backend, large, bits):
    if large:
        raise Mismatch(f'"{backend}" differs from "reference" in float{bits}: {large}')


def shrunk(trial):
    """A trial that fails as `trial` does, from which no cell, operation, output or option can be dropped."""
    for simpler in _simplifications(trial):
        try:
            compare(simpler)
        except Mismatch:
            return shrunk(simpler)
    return trial


def _simplifications(trial):
    def without_each(items):
        return [items[:index] + items[index + 1 :] for index in range(len(items))]

    if len(trial.recipes) > 1:
        half = len(trial.recipes) // 2
        halves = [trial.recipes[:half], trial.recipes[half:]]
        return [trial.replace(recipes=part) for part in halves + without_each(trial.recipes)]
    (recipe,) = trial.recipes
    parts = [{field: fewer} for field in ("operations", "outputs") for fewer in without_each(getattr(recipe, field))]
    simpler = [trial.replace(recipes=(dataclasses.replace(recipe, **change),)) for change in parts]
    return simpler + [trial.replace(given=fewer) for fewer in without_each(trial.given)]
