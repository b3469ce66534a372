"""Tags parts of speech with a bidirectional LSTM over each word, its ending and its first letter.

python examples/tagger.py
python examples/tagger.py train.conllu --validation dev.conllu --test test.conllu
"""

import gzip
import random
from pathlib import Path
from typing import Any

import common
import conllu
import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn import training
from jaxrnn.language import Vocabulary

Sentence = list[tuple[str, str]]  # each word with its tag
FEATURES = (str.lower, lambda word: word[-3:].lower(), lambda word: word[:1])
SIZES = (64, 48, 16)
RATE, DROPOUT, BATCH_SIZE = 1e-2, 0.25, 32


def read(path: Path, encoding: str = "utf-8-sig") -> list[Sentence]:
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
        try:
            parsed = list(conllu.parse_incr(file, fields=("id", "form", "lemma", "upos")))
        except conllu.exceptions.ParseException as error:
            raise ValueError(f"{path} is not CoNLL-U: {error}") from None
    sentences = []
    for tokens in parsed:
        words = [token for token in tokens if isinstance(token["id"], int)]  # 3-4 and 8.1 are not words
        for word in words:
            if word.get("upos") in (None, "", "_"):
                raise ValueError(f"{path}, sentence {len(sentences) + 1}: word {word['id']} has no tag in column 4.")
        if [word["id"] for word in words] != list(range(1, len(words) + 1)):
            raise ValueError(f"{path}, sentence {len(sentences) + 1}: ids do not count up from 1. Check blank lines.")
        if words:
            sentences.append([(word["form"], word["upos"].upper()) for word in words])
    if not sentences:
        raise ValueError(f"{path} has no sentences.")
    return sentences


def made_up(count: int) -> list[Sentence]:
    """Sentences in which only a later word tells whether the first is a verb or a noun."""
    choose, words = random.Random(0).choice, ["fish", "book", "watch", "plant", "duck", "train", "paint", "water"]
    forms = [
        "VERB the/DET NOUN",
        "NOUN is/AUX good/ADJ",
        "VERB that/DET NOUN now/ADV",
        "NOUN can/AUX VERB the/DET NOUN",
    ]
    return [
        [tuple(part.split("/")) if "/" in part else (choose(words), part) for part in choose(forms).split()]
        for _ in range(count)
    ]


class Codes:
    """Turns sentences into ids. Features that training shows once are unknown, so that unknown is learned too."""

    def __init__(self, sentences: list[Sentence]) -> None:
        words = [word for sentence in sentences for word, _ in sentence]
        self.features = [Vocabulary.build([map(feature, words)], unit="word", min_count=2) for feature in FEATURES]
        self.tags = Vocabulary.build(([tag for _, tag in sentence] for sentence in sentences), unit="word")

    def batches(self, sentences: list[Sentence], batch_size: int, **options: Any) -> training.Batches:
        def encode(words: tuple[str, ...], tags: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
            ids = [vocabulary.encode(map(f, words)) for vocabulary, f in zip(self.features, FEATURES, strict=True)]
            return np.stack(ids, axis=-1), self.tags.encode(tags)

        return training.bucketed_batches((encode(*zip(*s, strict=True)) for s in sentences), batch_size, **options)


class Features(jaxrnn.Cell):
    """Joins one embedding for each of a word's ids."""

    embeddings: tuple[jaxrnn.Embedding, ...]

    def __call__(self, state: tuple[()], ids: jax.Array) -> tuple[tuple[()], jax.Array]:
        return state, jnp.concatenate([embed((), i)[1] for embed, i in zip(self.embeddings, ids, strict=True)])


def build(key: jax.Array, codes: Codes, hidden_size: int, bidirectional: bool) -> jaxrnn.Stack:
    *keys, recurrent_key, output_key = jax.random.split(key, len(SIZES) + 2)
    small = jax.nn.initializers.normal(0.1)
    tables = zip(keys, map(len, codes.features), SIZES, strict=True)
    return jaxrnn.Stack(
        (
            Features(tuple(jaxrnn.Embedding.init(*table, table_init=small) for table in tables)),
            jaxrnn.Dropout(DROPOUT),
            jaxrnn.Stack.init(recurrent_key, jaxrnn.LSTM, sum(SIZES), (hidden_size,), bidirectional=bidirectional),
            jaxrnn.Linear.init(output_key, hidden_size * (1 + bidirectional), len(codes.tags)),
        )
    )


def loss(model: jaxrnn.Cell, batch: Any, key: jax.Array | None) -> training.Loss:
    (words, tags), (lengths, _) = batch
    _, logits = jaxrnn.scan(model, words, lengths=lengths, key=key)
    mask = jaxrnn.length_mask(lengths, tags.shape[-1])
    mean = jaxrnn.cross_entropy(logits, tags, mask=mask, label_smoothing=0.1)
    return training.Loss(mean, mask.sum(), metrics={"accuracy": jnp.mean(logits.argmax(-1) == tags, where=mask)})


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "tagger.png")
    parser.add_argument("file", nargs="?", type=Path, help="CoNLL-U to train on, gzipped or not")
    parser.add_argument("--validation", type=Path, help="CoNLL-U; without it, the last tenth of the training file")
    parser.add_argument("--test", type=Path, help="CoNLL-U to score at the end")
    parser.add_argument("--one-direction", action="store_true", help="read only from left to right")
    parser.add_argument("--hidden-size", type=common.positive, default=128, help="in each direction")
    parser.add_argument("--epochs", type=common.positive, default=5, help="passes over the training sentences")
    args = parser.parse_args(argv)

    train = read(args.file, args.encoding) if args.file else made_up(640)
    test = args.test and read(args.test, args.encoding)
    if args.validation:
        held_out = read(args.validation, args.encoding)
    else:
        train, held_out = train[: len(train) * 9 // 10], train[len(train) * 9 // 10 :]
    if not train:
        raise ValueError(f"{args.file} has only one sentence, which leaves none for validation.")
    codes = Codes(train)
    batches = codes.batches(train, BATCH_SIZE, seed=args.seed, buckets=4 if args.file else 1)
    model_key, dropout_key = jax.random.split(jax.random.key(args.seed))
    fitted = jaxrnn.fit(
        build(model_key, codes, args.hidden_size, not args.one_direction),
        loss,
        common.optimizer(RATE, args.epochs * len(batches)),
        batches,
        epochs=args.epochs,
        key=dropout_key,
        validation=codes.batches(held_out, 64, buckets=1),
        callback=common.show,
    )
    if test:
        print(
            f"test accuracy {training.evaluate(fitted.model, loss, codes.batches(test, 64, buckets=1))['accuracy']:.4f}"
        )

    sentence = held_out[0][:20]
    (words, _), _ = next(iter(codes.batches([sentence], 1)))
    probabilities = jax.nn.softmax(jaxrnn.scan(fitted.model, words[0])[1])[:, codes.tags.encode(codes.tags.tokens)]
    with common.drawing(args.plot, 2) as (left, right):
        common.draw_history(left, fitted.history)
        right.imshow(probabilities.T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        right.set_xticks(range(len(sentence)), [word for word, _ in sentence], rotation=90)
        right.set_yticks(range(len(codes.tags.tokens)), codes.tags.tokens)
        right.set_title("Each tag's probability in a validation sentence")


if __name__ == "__main__":
    common.run(main)
