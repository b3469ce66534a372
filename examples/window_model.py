"""Compares fixed-window language models with recurrent ones: loss and parameter count against window size.

    python examples/window_model.py
    python examples/window_model.py book.txt --updates 2000 --windows 1 2 4 8 16 32

A window model needs more weights for each character that it can see. A recurrent one shares its weights over time.
"""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import common
import jax
import jax.numpy as jnp
from language_model import loss

import jaxrnn
from jaxrnn import training
from jaxrnn.language import Vocabulary

SIZE, BATCH_SIZE, STEPS = 32, 32, 64


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "window_model.png")
    parser.add_argument("file", nargs="?", type=Path, help="text; without it, Python's help pages")
    parser.add_argument("--windows", type=common.positive, nargs="+", default=[1, 2, 4, 16], help="sizes to try")
    parser.add_argument("--hidden-size", type=common.positive, default=128, help="of every model")
    parser.add_argument("--updates", type=common.positive, default=400, help="for each model")
    args = parser.parse_args(argv)

    text = args.file.read_text(args.encoding) if args.file else "\n".join(topics.values())
    if len(text) < 20:
        raise ValueError(f"{args.file} has {len(text)} characters, too few to train and validate on.")
    cut = len(text) * 9 // 10
    vocabulary = Vocabulary.build(text[:cut])
    train, held_out = (
        training.stream_windows(vocabulary.encode(t), BATCH_SIZE, STEPS) for t in (text[:cut], text[cut:])
    )
    keys, hidden, windows = jax.random.split(jax.random.key(args.seed), 3), args.hidden_size, sorted(args.windows)

    def measure(name: str, *body: Any) -> tuple[float, int]:
        embedding = jaxrnn.Embedding.init(keys[0], len(vocabulary), SIZE)
        model = jaxrnn.Stack((embedding, *body, jaxrnn.Linear.init(keys[2], hidden, len(vocabulary))))
        model = jaxrnn.fit(model, loss, common.optimizer(8e-3, args.updates), train, steps=args.updates).model
        nats, count = training.evaluate(model, loss, held_out)["loss"], sum(a.size for a in jax.tree.leaves(model))
        print(f"{name:10} validation loss {nats:.3f}  parameters {count:,}", flush=True)
        return nats, count

    fixed = [
        measure(f"window {n}", jaxrnn.Window(n, SIZE), jaxrnn.Linear.init(keys[1], n * SIZE, hidden), jnp.tanh)
        for n in windows
    ]
    recurrent = {c.__name__: measure(c.__name__, c.init(keys[1], SIZE, hidden)) for c in (jaxrnn.Elman, jaxrnn.LSTM)}

    with common.drawing(args.plot, 2) as panels:
        for index, label in enumerate(("validation loss, nats a character", "parameters")):
            axes = panels[index]
            axes.plot(windows, [result[index] for result in fixed], "o-", label="window model")
            for (name, result), colour in zip(recurrent.items(), ("C1", "C2"), strict=True):
                axes.axhline(result[index], color=colour, linestyle="--", label=name)
            axes.set(xscale="log", xlabel="window size, characters", ylabel=label)
            axes.set_xticks(windows, map(str, windows))
            axes.minorticks_off()
            axes.legend()


if __name__ == "__main__":
    common.run(main)
