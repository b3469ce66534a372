"""Trains a character-level LSTM language model on a text file, and prints a sample of what it writes.

    python examples/language_model.py                           # Python's own help pages, in under a minute
    python examples/language_model.py book.txt --updates 2000

The text is cut into `batch` long rows, which are read a window at a time. The state is carried from one window
to the next, but gradients stop at its edge: truncated backpropagation through time.
"""

import argparse
import functools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import numpy as np
import optax
from tqdm import trange

import jaxrnn

OPTIONS = [
    ("embedding", 64, "size of a character's vector"),
    ("hidden", 256, "width of the LSTM"),
    ("batch", 32, "rows read side by side"),
    ("steps", 64, "characters in a window"),
    ("updates", 500, "windows to train on"),
    ("learning-rate", 8e-3, "peak of the one-cycle schedule"),
    ("weight-decay", 0.1, "of AdamW"),
    ("held-out", 0.1, "share of the text, at its end, kept for validation"),
    ("sample", 400, "characters to write"),
    ("temperature", 0.7, "of the sample; lower is more predictable"),
    ("seed", 0, "for the weights and the sample"),
]


def windows(ids: np.ndarray, batch: int, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inputs, and the characters that follow them, each [batch, steps]. The last window may be shorter."""
    length = (len(ids) - 1) // batch
    inputs, targets = (ids[shift : shift + batch * length].reshape(batch, length) for shift in (0, 1))
    for start in range(0, length, steps):
        yield inputs[:, start : start + steps], targets[:, start : start + steps]


@jax.jit
def loss(model: jaxrnn.Stack, state: Any, inputs: jax.Array, targets: jax.Array) -> tuple[jax.Array, Any]:
    state, logits = jaxrnn.scan(model, inputs, state=state)
    return jaxrnn.cross_entropy(logits, targets), state


def train(model: jaxrnn.Stack, ids: np.ndarray, args: argparse.Namespace) -> tuple[jaxrnn.Stack, float]:
    """Returns the trained model, and the characters it read in a second once compiled."""
    schedule = optax.cosine_onecycle_schedule(args.updates, args.learning_rate)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=args.weight_decay))

    @jax.jit
    def update(model: jaxrnn.Stack, moments: Any, state: Any, inputs: jax.Array, targets: jax.Array) -> Any:
        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(model, state, inputs, targets)
        changes, moments = optimiser.update(gradient, moments, model)
        return optax.apply_updates(model, changes), moments, state, value

    epoch = [window for window in windows(ids, args.batch, args.steps) if window[0].shape[1] == args.steps]
    moments, times = optimiser.init(model), []
    for number in (progress := trange(args.updates, unit="update", mininterval=0.5)):
        if number % len(epoch) == 0:
            state = jaxrnn.initial_state(model, args.batch)
        model, moments, state, value = update(model, moments, state, *epoch[number % len(epoch)])
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
        times.append(time.perf_counter())
    return model, (args.updates - 1) * args.batch * args.steps / (times[-1] - times[0])


def evaluate(model: jaxrnn.Stack, ids: np.ndarray, batch: int, steps: int) -> float:
    """The mean loss, in nats a character."""
    state, total, count = jaxrnn.initial_state(model, batch), 0.0, 0
    for inputs, targets in windows(ids, batch, steps):
        value, state = loss(model, state, inputs, targets)
        total, count = total + float(value) * targets.size, count + targets.size
    return total / count


@functools.partial(jax.jit, static_argnames="length")
def sample(model: jaxrnn.Stack, prompt: jax.Array, key: jax.Array, length: int, temperature: float) -> jax.Array:
    """The `length` characters that the model draws after reading `prompt`."""

    def draw(carry: Any, key: jax.Array) -> Any:
        state, logits = carry
        drawn = jax.random.categorical(key, logits / temperature)
        return jaxrnn.step(model, drawn, state=state), drawn

    state, logits = jaxrnn.scan(model, prompt)
    return jax.lax.scan(draw, (state, logits[-1]), jax.random.split(key, length))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text (default: Python's help pages)")
    for option, default, meaning in OPTIONS:
        parser.add_argument(f"--{option}", type=type(default), default=default, help=f"{meaning} (default: {default})")
    args = parser.parse_args()
    if min(args.embedding, args.hidden, args.batch, args.steps, args.sample, args.learning_rate, args.temperature) <= 0:
        parser.error("sizes, the learning rate and the temperature must be positive")
    if args.updates < 4 or not 0 < args.held_out < 1:
        parser.error("--updates must be at least 4, to hold a cycle, and --held-out must lie between 0 and 1")
    try:
        text = args.file.read_text(encoding="utf-8") if args.file else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.file}: {error}")

    alphabet = sorted(set(text))
    numbers = {character: number for number, character in enumerate(alphabet)}
    ids = np.array([numbers[character] for character in text], np.int32)
    training, validation = np.split(ids, [round(len(ids) * (1 - args.held_out))])
    if len(training) <= args.batch * args.steps or len(validation) <= args.batch:
        parser.error(
            f"{len(training)} characters to train on and {len(validation)} to validate on are too few. "
            "Give a longer text, or lower --batch and --steps."
        )

    keys = jax.random.split(jax.random.key(args.seed), 4)
    model = jaxrnn.Stack(
        (
            jaxrnn.Embedding.init(keys[0], len(alphabet), args.embedding),
            jaxrnn.LSTM.init(keys[1], args.embedding, args.hidden),
            jaxrnn.Linear.init(keys[2], args.hidden, len(alphabet)),
        )
    )
    print(f"{len(text):,} characters of {len(alphabet)} kinds\n")
    print(jaxrnn.explain(model, next(windows(training, args.batch, args.steps))[0]), end="\n\n", flush=True)

    model, speed = train(model, training, args)
    nats = evaluate(model, validation, args.batch, args.steps)
    print(f"\nvalidation loss: {nats:.3f} nats a character ({nats / math.log(2):.3f} bits)")
    print(f"training speed: {speed:,.0f} characters a second\n")

    prompt = validation[:40]
    written = np.asarray(sample(model, prompt, keys[3], args.sample, args.temperature))
    print("".join(alphabet[number] for number in [*prompt, *written]))


if __name__ == "__main__":
    main()
