"""Trains several cells on the adding or the copying problem, and plots their gradients and their learning.

Adding: each step has a number in [0, 1] and a flag, and the target is the sum of the two flagged numbers,
one in each half. Copying: repeat the first ten symbols on a cue, after a long wait. Elman's gradient
vanishes long before it reaches what matters; the other cells start with time constants as long as the task.

    python examples/long_memory.py adding --steps 1000
    python examples/long_memory.py copying --steps 200
"""

import argparse
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import common
import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure

import jaxrnn
from jaxrnn import analysis
from jaxrnn.initializers import chrono

SYMBOLS, COPIED = 8, 10
BLANK, CUE = SYMBOLS, SYMBOLS + 1
CELLS = "Elman", "GRU", "LSTM", "PeepholeLSTM", "MinGRU", "MinLSTM", "SLSTM", "LRU"


def adding_batch(key: jax.Array, rows: int, steps: int) -> tuple[jax.Array, jax.Array]:
    value_key, first_key, second_key = jax.random.split(key, 3)
    values = jax.random.uniform(value_key, (rows, steps))
    first = jax.random.randint(first_key, (rows,), 0, steps // 2)
    second = jax.random.randint(second_key, (rows,), steps // 2, steps)
    flags = jax.nn.one_hot(first, steps) + jax.nn.one_hot(second, steps)
    return jnp.stack([values, flags], axis=-1), (values * flags).sum(1, keepdims=True)


def adding_loss(model: jaxrnn.Cell, xs: jax.Array, sums: jax.Array) -> jax.Array:
    return jaxrnn.l2_loss(jaxrnn.encode(model, xs), sums)


def copying_batch(key: jax.Array, rows: int, steps: int) -> tuple[jax.Array, jax.Array]:
    symbols = jax.random.randint(key, (rows, COPIED), 0, SYMBOLS)
    ids = jnp.full((rows, steps), BLANK).at[:, :COPIED].set(symbols).at[:, -COPIED - 1].set(CUE)
    return jax.nn.one_hot(ids, SYMBOLS + 2), symbols


def copying_loss(model: jaxrnn.Cell, xs: jax.Array, symbols: jax.Array) -> jax.Array:
    return jaxrnn.cross_entropy(jaxrnn.scan(model, xs)[1][:, -COPIED:], symbols)


class Task(NamedTuple):
    batch: Callable[..., tuple[jax.Array, jax.Array]]
    loss: Callable[..., jax.Array]
    input_size: int
    output_size: int
    guessing: float  # the loss of a model with no memory
    defaults: dict[str, object]


TASKS = {
    "adding": Task(
        adding_batch,
        adding_loss,
        input_size=2,
        output_size=1,
        guessing=1 / 6,
        defaults={"cells": ["Elman", "GRU", "LSTM", "MinGRU"], "steps": 1000, "width": 16, "rate": 0.03},
    ),
    "copying": Task(
        copying_batch,
        copying_loss,
        input_size=SYMBOLS + 2,
        output_size=SYMBOLS,
        guessing=math.log(SYMBOLS),
        defaults={"cells": ["Elman", "GRU", "LRU"], "steps": 200, "width": 64, "rate": 0.01},
    ),
}


def make_model(key: jax.Array, name: str, task: Task, width: int, steps: int) -> jaxrnn.Stack:
    options = {"Elman": {}, "LRU": {"min_radius": 1 - 1 / steps, "max_radius": 1 - 0.1 / steps}}
    cell_key, readout_key = jax.random.split(key)
    cell = getattr(jaxrnn, name).init(
        cell_key, task.input_size, width, **options.get(name, {"bias_init": chrono(steps)})
    )
    return jaxrnn.Stack((cell, jaxrnn.Linear.init(readout_key, width, task.output_size)))


def train(model: jaxrnn.Stack, task: Task, key: jax.Array, args: argparse.Namespace) -> tuple[jaxrnn.Stack, jax.Array]:
    """Returns the trained model and the loss at each update. Every batch is new."""
    schedule = optax.cosine_decay_schedule(args.rate, args.updates)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))

    def update(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        model, moments = carry
        loss, gradient = jax.value_and_grad(task.loss)(model, *task.batch(key, args.batch, args.steps))
        changes, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(model, changes), moments), loss

    (model, _), losses = jax.lax.scan(update, (model, optimiser.init(model)), jax.random.split(key, args.updates))
    return model, losses


def plot(path: Path, task: Task, before: dict, after: dict, curves: dict) -> None:
    figure = Figure(figsize=(14, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    analysis.plot_gradient_flow(before, axes=left).set_title("Before training")
    analysis.plot_gradient_flow(after, axes=middle).set_title("After training")
    for name, losses in curves.items():
        right.plot(losses, label=name, linewidth=0.7)
    right.axhline(task.guessing, color="black", linestyle=":", label="guessing")
    right.set(title="Training", xlabel="update", ylabel="loss", yscale="log")
    right.legend(loc="lower left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)
    print(f"Drew {path}")


def parse_arguments() -> argparse.Namespace:
    parser = common.parser(__doc__, "long_memory.png")
    parser.add_argument("task", nargs="?", choices=TASKS, default="adding", help="the problem")
    parser.add_argument("--updates", type=common.positive, default=2000, help="for each cell")
    parser.add_argument("--batch", type=common.positive, default=16, help="the sequences in each update")
    by_task = parser.add_argument_group("options whose defaults depend on the task", argument_default=argparse.SUPPRESS)
    by_task.add_argument("--cells", nargs="+", choices=CELLS, help="the cells to compare")
    by_task.add_argument("--steps", type=common.positive, help="the length of a sequence")
    by_task.add_argument("--width", type=common.positive, help="the size of the state")
    by_task.add_argument("--rate", type=float, help="Adam's first learning rate")
    parser.set_defaults(**TASKS[parser.parse_args().task].defaults)
    args = parser.parse_args()
    if args.steps <= 2 * COPIED:
        parser.error(f"--steps must be more than {2 * COPIED}")
    if not 0 < args.rate < math.inf:
        parser.error("--rate must be positive")
    return args


def main() -> None:
    args = parse_arguments()
    task = TASKS[args.task]
    model_key, train_key, test_key = jax.random.split(jax.random.key(args.seed), 3)
    xs, targets = task.batch(test_key, 1000, args.steps)
    before, after, curves = {}, {}, {}
    print(f"{args.task}, {args.steps} steps: guessing gives a loss of {task.guessing:.3f}")
    for name in args.cells:
        started, cpu_started = time.perf_counter(), time.process_time()
        model = make_model(model_key, name, task, args.width, args.steps)
        trained, curves[name] = train(model, task, train_key, args)
        loss = float(task.loss(trained, xs, targets))
        seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
        print(f"{name:12} test loss {loss:.6f} after {seconds:.0f} s ({cpu_seconds:.0f} s of CPU)", flush=True)
        before[name], after[name] = (analysis.gradient_flow(m, xs[:8]) for m in (model, trained))
    plot(args.plot, task, before, after, curves)


if __name__ == "__main__":
    common.run(main)
