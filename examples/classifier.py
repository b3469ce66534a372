"""Gives each text one label, with a bidirectional GRU and `encode`.

    python examples/classifier.py
    python examples/classifier.py reviews.csv --text review --label stars --unit word

With no file, it learns whether a line of Python's manual is as written, reversed or shuffled.
"""

import random
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import common
import jax
import numpy as np

import jaxrnn
from jaxrnn import training
from jaxrnn.language import Vocabulary


def read(path: Path, text: str, label: str, encoding: str) -> list[tuple[str, str]]:
    table = common.read_table(path, encoding)
    texts, labels = common.column(table, text), common.column(table, label)
    for line in labels.index[labels == ""][:1]:
        raise ValueError(f"{path}, line {line}: the label is empty.")
    return list(zip(texts, labels.str.normalize("NFC").str.casefold(), strict=True))


def made_up(count: int) -> list[tuple[str, str]]:
    rng = random.Random(0)
    lines = sorted({line[:24] for text in topics.values() for line in text.splitlines() if line[:1].isalpha()})
    ways = {"as written": str, "reversed": lambda s: s[::-1], "shuffled": lambda s: "".join(rng.sample(s, len(s)))}
    return [(ways[way := rng.choice(list(ways))](line), way) for line in rng.sample(lines, count)]


def loss(model: jaxrnn.Cell, batch: Any, key: jax.Array | None) -> training.Loss:
    (ids, labels), (lengths, _) = batch
    logits = jaxrnn.encode(model, ids, lengths=lengths, key=key)
    return training.Loss(
        jaxrnn.cross_entropy(logits, labels), metrics={"accuracy": (logits.argmax(-1) == labels).mean()}
    )


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "classifier.png")
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file with a header")
    parser.add_argument("--text", default="text", help="the column of texts")
    parser.add_argument("--label", default="label", help="the column of labels, in which letter case is ignored")
    parser.add_argument("--unit", choices=("character", "word"), default="character", help="what one step reads")
    parser.add_argument("--hidden-size", type=common.positive, default=64, help="in each direction")
    parser.add_argument("--epochs", type=common.positive, default=8, help="the most passes over the training rows")
    args = parser.parse_args(argv)

    rows = read(args.file, args.text, args.label, args.encoding) if args.file else made_up(1600)
    random.Random(args.seed).shuffle(rows)
    classes, cut = {name: i for i, name in enumerate(sorted({label for _, label in rows}))}, len(rows) * 4 // 5
    if len(classes) < 2:
        raise ValueError(f"Every row has the label {rows[0][1]!r}, so there is nothing to tell apart.")
    vocabulary = Vocabulary.build((text for text, _ in rows[:cut]), unit=args.unit, min_count=2)
    examples = [(vocabulary.encode(text), classes[label]) for text, label in rows]
    train = training.bucketed_batches(examples[:cut], 32, seed=args.seed, buckets=3 if args.file else 1)
    held_out = training.bucketed_batches(examples[cut:], 64, buckets=1)

    keys = jax.random.split(jax.random.key(args.seed), 4)
    model = jaxrnn.Stack(
        (
            jaxrnn.Embedding.init(keys[0], len(vocabulary), 32),
            jaxrnn.Dropout(0.1),
            jaxrnn.Stack.init(keys[1], jaxrnn.GRU, 32, (args.hidden_size,), bidirectional=True),
            jaxrnn.Linear.init(keys[2], 2 * args.hidden_size, len(classes)),
        )
    )
    optimizer = common.optimizer(1e-2, args.epochs * len(train))
    fitted = jaxrnn.fit(
        model,
        loss,
        optimizer,
        train,
        epochs=args.epochs,
        key=keys[3],
        validation=held_out,
        patience=3,
        callback=common.show,
    )

    counts = np.zeros((len(classes), len(classes)), int)
    for (ids, labels), (lengths, _) in held_out:
        np.add.at(counts, (labels, np.asarray(jaxrnn.encode(fitted.model, ids, lengths=lengths)).argmax(-1)), 1)
    accuracy, commonest = counts.trace() / counts.sum(), counts.sum(1).max() / counts.sum()
    print(f"validation accuracy {accuracy:.4f}; always giving the commonest label {commonest:.4f}")
    with common.drawing(args.plot, 2) as (left, right):
        common.draw_history(left, fitted.history)
        right.figure.colorbar(right.imshow(counts, cmap="Blues"), label="validation rows")
        right.set_xticks(range(len(classes)), classes, rotation=90)
        right.set_yticks(range(len(classes)), classes)
        right.set(xlabel="predicted", ylabel="label")


if __name__ == "__main__":
    common.run(main)
