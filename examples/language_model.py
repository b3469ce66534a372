"""Trains an LSTM language model on a text file, and prints a sample of what it writes.

    python examples/language_model.py                           # Python's own help pages, in under a minute
    python examples/language_model.py book.txt --updates 2000
    python examples/language_model.py book.txt --unit word --prompt "It was"

The text is cut into `batch` long rows, which are read a window at a time. The state is carried from one window
to the next, but gradients stop at its edge: truncated backpropagation through time. The loop is written out by
hand here; the other examples leave it to `jaxrnn.fit`.
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import common
import jax
import numpy as np
import optax
from tqdm import trange

import jaxrnn
from jaxrnn import language, training

OPTIONS = [
    ("vocabulary", 10_000, "the most ids; rarer tokens, and those seen once, are unknown"),
    ("embedding", 64, "size of a token's vector"),
    ("hidden", 256, "width of the LSTM"),
    ("batch", 32, "rows read side by side"),
    ("steps", 64, "tokens in a window"),
    ("updates", 400, "windows to train on"),
    ("learning-rate", 8e-3, "peak of the one-cycle schedule"),
    ("weight-decay", 0.1, "of AdamW"),
    ("held-out", 0.1, "share of the text, at its end, kept for validation"),
    ("sample", 400, "tokens to write"),
    ("temperature", 0.7, "of the sample; lower is more predictable"),
]


def loss(model: jaxrnn.Cell, batch: Any, key: jax.Array | None, state: Any) -> training.Loss:
    """The loss of one window, in the form that `fit` and `evaluate` take."""
    inputs, targets, lengths = batch
    state, logits = jaxrnn.scan(model, inputs, lengths=lengths, state=state, key=key)
    mask = jaxrnn.length_mask(lengths, inputs.shape[-1])
    return training.Loss(jaxrnn.cross_entropy(logits, targets, mask=mask), mask.sum(), state)


def train(model: jaxrnn.Stack, ids: np.ndarray, args: argparse.Namespace) -> tuple[jaxrnn.Stack, list[float], float]:
    """Returns the trained model, the loss at each update, and the tokens it read in a second once compiled."""
    schedule = optax.cosine_onecycle_schedule(args.updates, args.learning_rate)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=args.weight_decay))

    @jax.jit
    def update(model: jaxrnn.Stack, moments: Any, state: Any, inputs: jax.Array, targets: jax.Array) -> Any:
        def objective(model: jaxrnn.Stack) -> tuple[jax.Array, Any]:
            final, logits = jaxrnn.scan(model, inputs, state=state)
            return jaxrnn.cross_entropy(logits, targets), final

        (value, state), gradient = jax.value_and_grad(objective, has_aux=True)(model)
        changes, moments = optimiser.update(gradient, moments, model)
        return optax.apply_updates(model, changes), moments, state, value

    windows = training.stream_windows(ids, args.batch, args.steps)
    epoch = [(inputs, targets) for inputs, targets, lengths in windows if lengths.min() == args.steps]
    moments, losses, times = optimiser.init(model), [], []
    for number in (progress := trange(args.updates, unit="update", mininterval=0.5)):
        if number % len(epoch) == 0:
            state = jaxrnn.initial_state(model, args.batch)
        model, moments, state, value = update(model, moments, state, *epoch[number % len(epoch)])
        losses.append(float(value))
        times.append(time.perf_counter())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return model, losses, (args.updates - 1) * args.batch * args.steps / (times[-1] - times[0])


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "language_model.png")
    parser.add_argument("file", nargs="?", type=Path, help="text; without it, Python's help pages")
    parser.add_argument("--unit", choices=("character", "word"), default="character", help="what a token is")
    parser.add_argument("--prompt", help="what the sample goes on from; without it, the held-out text's start")
    for option, default, meaning in OPTIONS:
        kind = common.positive if isinstance(default, int) else float
        parser.add_argument(f"--{option}", type=kind, default=default, help=meaning)
    args = parser.parse_args(argv)
    if not (args.learning_rate > 0 and args.temperature >= 0 and 0 < args.held_out < 1):
        parser.error("--learning-rate must be positive, --temperature 0 or more, and --held-out between 0 and 1")
    if args.updates < 4:
        parser.error("--updates must be at least 4, to hold a cycle")

    text = args.file.read_text(args.encoding) if args.file else "\n".join(topics.values())
    tokens = language.Vocabulary((), args.unit).split(text)
    cut = round(len(tokens) * (1 - args.held_out))
    if cut <= args.batch * args.steps or len(tokens) - cut < 2:
        raise ValueError(
            f"{cut} {args.unit}s to train on and {len(tokens) - cut} to validate on are too few. "
            "Give a longer text, or lower --batch and --steps."
        )
    vocabulary = language.Vocabulary.build([tokens[:cut]], unit=args.unit, min_count=2, max_size=args.vocabulary)
    ids, validation = np.split(vocabulary.encode(tokens), [cut])

    keys = jax.random.split(jax.random.key(args.seed), 4)
    model = jaxrnn.Stack(
        (
            jaxrnn.Embedding.init(keys[0], len(vocabulary), args.embedding),
            jaxrnn.LSTM.init(keys[1], args.embedding, args.hidden),
            jaxrnn.Linear.init(keys[2], args.hidden, len(vocabulary)),
        )
    )
    unknown = np.mean(validation == vocabulary.unknown)
    print(f"{len(tokens):,} {args.unit}s, {len(vocabulary):,} ids, {unknown:.1%} of the held-out text unknown\n")
    print(jaxrnn.explain(model, np.zeros((args.batch, args.steps), np.int32)), end="\n\n", flush=True)

    model, losses, speed = train(model, ids, args)
    nats = training.evaluate(model, loss, training.stream_windows(validation, args.batch, args.steps))["loss"]
    print(f"\nvalidation loss: {nats:.3f} nats a {args.unit} ({nats / math.log(2):.3f} bits)")
    print(f"training speed: {speed:,.0f} {args.unit}s a second\n")

    prompt = vocabulary.encode(args.prompt) if args.prompt else validation[:40]
    written = language.generate(model, prompt, args.sample, key=keys[3], temperature=args.temperature).tokens
    print(vocabulary.decode(np.concatenate([prompt, written])), end="\n\n")
    with common.drawing(args.plot) as axes:
        axes.plot(losses, linewidth=0.7, label="training")
        axes.plot(len(losses), nats, "o", label="validation")
        axes.set(xlabel="updates", ylabel=f"nats a {args.unit}")
        axes.legend()


if __name__ == "__main__":
    common.run(main)
