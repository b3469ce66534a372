"""Trains a recipe and scores it; with --time, races it against torch and against a hand-written loop.

python -m benchmarks.recipes tagging train.conllu test.conllu [--one-direction]
python -m benchmarks.recipes forecasting ETTh1.csv
python -m benchmarks.recipes characters tinyshakespeare.txt --time 50
python -m benchmarks.recipes generation
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import common
import jax
import numpy as np
import optax

import jaxrnn
from benchmarks.recipes import tasks
from jaxrnn import language, training


def race(contenders: dict[str, Callable[[], Any]], rounds: int) -> dict[str, tuple[float, float]]:
    """The seconds of each contender's first call, and the median of its later ones. They take turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, call) in itertools.product(range(1 + rounds), contenders.items()):
        time.sleep(0.1)  # for the threads of the one before to stop spinning
        start = time.perf_counter()
        jax.block_until_ready(call())
        times[name].append(time.perf_counter() - start)
    return {name: (first, statistics.median(later)) for name, (first, *later) in times.items()}


def by_hand(recipe: tasks.Recipe, optimizer: Any) -> Callable[[list[Any]], Any]:
    """The leanest loop: it donates its buffers, checks nothing and never waits."""
    carries_state = recipe.loss is tasks.language_model.loss

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, moments: Any, key: jax.Array, state: Any, batch: Any) -> Any:
        def objective(model: Any) -> Any:
            result = recipe.loss(model, batch, step_key, *[state] * carries_state)
            return result.mean, result.state

        key, step_key = jax.random.split(key)
        gradients, state = jax.grad(objective, has_aux=True)(model)
        updates, moments = optimizer.update(gradients, moments, model)
        return optax.apply_updates(model, updates), moments, key, state

    def loop(batches: list[Any]) -> Any:
        carry = jax.tree.map(jax.numpy.copy, recipe.model), optimizer.init(recipe.model), jax.random.key(0), None
        for batch in batches:
            carry = step(*carry, batch)
        return carry

    return loop


def time_recipe(recipe: tasks.Recipe, twin_name: str, updates: int, rounds: int) -> None:
    from benchmarks.recipes import twins

    batches = list(itertools.islice(itertools.chain.from_iterable(map(recipe.batches, itertools.count())), updates))
    optimizer = common.optimizer(recipe.rate, recipe.updates, recipe.weight_decay)
    twin = getattr(twins, twin_name)(recipe.model)
    theirs = twin.eval()(twins.as_tensors(batches[0])).item()
    contenders = {
        "fit": lambda: jaxrnn.fit(recipe.model, recipe.loss, optimizer, batches, progress=False).model,
        "by hand": functools.partial(by_hand(recipe, optimizer), batches),
        "torch": lambda: twins.train(twin, recipe, batches),
    }
    times = race(contenders, rounds)
    np.testing.assert_allclose(training.evaluate(recipe.model, recipe.loss, batches[:1])["loss"], theirs, rtol=1e-4)
    wholes = {name: first + later * (recipe.updates / updates - 1) for name, (first, later) in times.items()}
    for name, (first, later) in times.items():
        print(
            f"{name:8} {1000 * later / updates:7.2f} ms an update ({later / times['torch'][1]:.2f} of torch), "
            f"{first - later:4.1f} s to start, so {wholes[name]:6.1f} s for {recipe.updates} updates "
            f"({wholes[name] / wholes['torch']:.2f} of torch)"
        )


def time_generation(steps: int, rounds: int) -> None:
    from benchmarks.recipes import twins

    keys = jax.random.split(jax.random.key(0), 4)
    layers = (
        jaxrnn.Embedding.init(keys[0], 65, 64),
        jaxrnn.LSTM.init(keys[1], 64, 256),
        jaxrnn.Linear.init(keys[2], 256, 65),
    )
    model = jaxrnn.Stack(layers)
    writer = twins.Writer(model)
    np.testing.assert_array_equal(language.generate(model, [1], 20).tokens, writer(1, 20, greedy=True))
    contenders = {
        "jaxrnn": lambda: language.generate(model, [1], steps, key=keys[3]),
        "torch": lambda: writer(1, steps),
    }
    times = race(contenders, rounds)
    for name, (_, seconds) in times.items():
        print(f"{name:8} {1e6 * seconds / steps:6.1f} microseconds a token ({times['torch'][1] / seconds:.1f}x torch)")


def main() -> None:
    twins = {"tagging": "Tagger", "forecasting": "Forecaster", "characters": "LanguageModel"}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=[*twins, "generation"])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--one-direction", action="store_true", help="for tagging, without --time")
    parser.add_argument("--time", type=common.positive, metavar="UPDATES", help="times this many updates, or tokens")
    parser.add_argument("--rounds", type=common.positive, default=3, help="of timing, after the one that compiles")
    args = parser.parse_args()
    if len(args.files) != (wanted := {"tagging": 2, "generation": 0}.get(args.recipe, 1)):
        parser.error(f"{args.recipe} takes {wanted} files")
    if args.one_direction and (args.time or args.recipe != "tagging"):
        parser.error("--one-direction is for tagging, without --time")

    if args.recipe == "generation":
        time_generation(args.time or 2000, args.rounds)
        return
    recipe = getattr(tasks, args.recipe)(*args.files, **({"bidirectional": False} if args.one_direction else {}))
    if args.time:
        time_recipe(recipe, twins[args.recipe], args.time, args.rounds)
        return
    optimizer = common.optimizer(recipe.rate, recipe.updates, recipe.weight_decay)
    fitted = jaxrnn.fit(
        recipe.model, recipe.loss, optimizer, recipe.batches, steps=recipe.updates, callback=common.show
    )
    print("test", end="  ")
    common.show(training.evaluate(fitted.model, recipe.scores, recipe.test), fitted.model)


if __name__ == "__main__":
    common.run(main)
