"""Rewrites one text as another, with a bidirectional encoder and a decoder that attends to it.

    python examples/encoder_decoder.py
    python examples/encoder_decoder.py pairs.csv --source english --target french --unit word

With no file, it learns to turn "3 March 2021" into "2021-03-03". The attention is that of Luong et al. (2015).
"""

import datetime
import random
from pathlib import Path
from typing import Any, NamedTuple

import common
import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn
from jaxrnn import language, training
from jaxrnn.language import Vocabulary


class Attention(jaxrnn.Cell):
    """Joins its input to the mean of the encoder's outputs, weighted by how well each matches it."""

    query: jax.Array

    def weights(self, h: jax.Array, context: Any) -> jax.Array:
        memory, real = context
        return jax.nn.softmax(memory @ (h @ self.query), where=real)

    def __call__(self, state: tuple[()], h: jax.Array, *, context: Any) -> tuple[tuple[()], jax.Array]:
        return state, jnp.concatenate([h, self.weights(h, context) @ context[0]])


class Model(NamedTuple):
    encoder: jaxrnn.Stack
    decoder: jaxrnn.Stack

    @classmethod
    def init(cls, key: jax.Array, sources: int, targets: int, size: int) -> "Model":
        keys = jax.random.split(key, 7)
        encoder = (
            jaxrnn.Embedding.init(keys[0], sources, size),
            jaxrnn.Stack.init(keys[1], jaxrnn.GRU, size, (size,), bidirectional=True),
        )
        decoder = (
            jaxrnn.Embedding.init(keys[2], targets, size),
            jaxrnn.GRU.init(keys[3], size, size),
            Attention(jaxrnn.Linear.init(keys[4], size, 2 * size).weight),
            jaxrnn.Linear.init(keys[5], 3 * size, size),
            jnp.tanh,
            jaxrnn.Linear.init(keys[6], size, targets),
        )
        return cls(jaxrnn.Stack(encoder), jaxrnn.Stack(decoder))

    def read(self, ids: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The decoder's context."""
        return jaxrnn.scan(self.encoder, ids, lengths=lengths)[1], jaxrnn.length_mask(lengths, ids.shape[-1])


def loss(model: Model, batch: Any, key: jax.Array | None) -> training.Loss:
    (sources, targets), (source_lengths, lengths) = batch
    context = model.read(sources, source_lengths)
    log_p = language.log_prob(model.decoder, targets, start=Vocabulary.start, lengths=lengths, context=context)
    return training.Loss(-log_p.sum() / lengths.sum(dtype=float), lengths.sum())


def made_up(count: int) -> list[tuple[str, str]]:
    rng = random.Random(0)
    days = [datetime.date.fromordinal(day) for day in rng.sample(range(712_000, 750_000), count)]
    forms = ["{0.day} {0:%B %Y}", "{0:%b} {0.day}, {0:%Y}", "{0:%d.%m.%Y}"]
    return [(rng.choice(forms).format(day), day.isoformat()) for day in days]


def main(argv: list[str] | None = None) -> None:
    parser = common.parser(__doc__, "encoder_decoder.png")
    parser.add_argument("file", nargs="?", type=Path, help="a CSV file with a header")
    parser.add_argument("--source", default="source", help="the column to read")
    parser.add_argument("--target", default="target", help="the column to write")
    parser.add_argument("--unit", choices=("character", "word"), default="character", help="what one step reads")
    parser.add_argument("--hidden-size", type=common.positive, default=48, help="of every layer")
    parser.add_argument("--epochs", type=common.positive, default=6, help="passes over the training pairs")
    parser.add_argument("--width", type=common.positive, default=4, help="of the beam")
    args = parser.parse_args(argv)

    pairs = made_up(1920)
    if args.file:
        table = common.read_table(args.file, args.encoding)
        pairs = list(zip(common.column(table, args.source), common.column(table, args.target), strict=True))
    if len(pairs) < 2:
        raise ValueError(f"{args.file} has only one pair, which leaves none for validation.")
    random.Random(args.seed).shuffle(pairs)
    cut = len(pairs) * 9 // 10
    sources, targets = (Vocabulary.build(side, unit=args.unit) for side in zip(*pairs[:cut], strict=True))
    examples = [(sources.encode(source, stop=True), targets.encode(target, stop=True)) for source, target in pairs]
    train = training.bucketed_batches(examples[:cut], 32, seed=args.seed, buckets=3 if args.file else 1)
    held_out = training.bucketed_batches(examples[cut:], 64, buckets=1)
    model = Model.init(jax.random.key(args.seed), len(sources), len(targets), args.hidden_size)
    optimizer = common.optimizer(1e-2, args.epochs * len(train))
    fitted = jaxrnn.fit(model, loss, optimizer, train, epochs=args.epochs, validation=held_out, callback=common.show)

    decoder, right_answers = fitted.model.decoder, 0
    steps = max(len(target) for _, target in examples)
    for (ids, wanted), (lengths, _) in held_out:
        context, prompts = fitted.model.read(ids, lengths), np.full((len(ids), 1), targets.start)
        beams = language.beam_search(decoder, prompts, steps, width=args.width, stop=targets.stop, context=context)
        best = np.asarray(beams.tokens)[:, 0]
        right_answers += sum(targets.decode(a) == targets.decode(b) for a, b in zip(best, wanted, strict=True))
    source, answer = sources.decode(ids[0]), targets.decode(best[0])
    print(f"{right_answers} of {len(pairs) - cut} validation pairs are exactly right. {source!r} gives {answer!r}.")

    written = best[0, : beams.lengths[0, 0]]
    _, states = jaxrnn.scan(jaxrnn.Stack(decoder.layers[:2]), np.r_[targets.start, written[:-1]])
    weights = jax.vmap(decoder.layers[2].weights, (0, None))(states, jax.tree.map(lambda rows: rows[0], context))
    with common.drawing(args.plot, 2) as (left, right):
        common.draw_history(left, fitted.history)
        right.imshow(weights[:, : lengths[0]], cmap="Blues", vmin=0, vmax=1)
        turn = 90 * (args.unit == "word")
        right.set_xticks(range(lengths[0]), [sources.decode([i]) for i in ids[0, : lengths[0]]], rotation=turn)
        right.set_yticks(range(len(written)), [targets.decode([i]) for i in written])
        right.set(xlabel="read", ylabel="written", title="Attention")


if __name__ == "__main__":
    common.run(main)
