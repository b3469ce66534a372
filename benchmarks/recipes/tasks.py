"""The recipes, in jaxrnn."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, NamedTuple

import forecaster
import jax
import language_model
import numpy as np
import tagger

import jaxrnn
from jaxrnn import training
from jaxrnn.language import Vocabulary


class Recipe(NamedTuple):
    model: jaxrnn.Stack
    loss: Any
    batches: training.Batches
    updates: int
    rate: float
    weight_decay: float
    test: training.Batches
    scores: Any  # the loss function that is evaluated on `test`


def tagging(train: Path, test: Path, bidirectional: bool = True) -> Recipe:
    sentences = tagger.read(train)
    codes = tagger.Codes(sentences)
    model = tagger.build(jax.random.key(0), codes, 128, bidirectional)
    batches, held_out = codes.batches(sentences, tagger.BATCH_SIZE), codes.batches(tagger.read(test), 64, buckets=1)
    return Recipe(model, tagger.loss, batches, 5 * len(batches), tagger.RATE, 0.01, held_out, tagger.loss)


def forecasting(table: Path) -> Recipe:
    """96 rows from 96, on the standard split of the hourly ETT files."""
    frame = forecaster.read(table)
    series = ((frame - frame[:8640].mean()) / frame[:8640].std(ddof=0)).to_numpy(np.float32)
    batches, test = (
        training.sliding_windows(rows, 96, 96, forecaster.BATCH_SIZE) for rows in (series[:8640], series[11424:14400])
    )
    model, loss = (
        forecaster.build(jax.random.key(0), 24, 128, 96),
        functools.partial(forecaster.loss, error=jaxrnn.l1_loss),
    )
    return Recipe(model, loss, batches, 10 * len(batches), forecaster.RATE, 0.01, test, forecaster.scores)


def characters(book: Path) -> Recipe:
    """Two GRU layers with dropout, tested on the last tenth of the text."""
    text = book.read_text("utf-8-sig")
    cut = len(text) * 9 // 10
    vocabulary = Vocabulary.build(text[:cut])
    batches, test = (training.stream_windows(vocabulary.encode(part), 32, 64) for part in (text[:cut], text[cut:]))
    keys = jax.random.split(jax.random.key(0), 3)
    model = jaxrnn.Stack(
        (
            jaxrnn.Embedding.init(keys[0], len(vocabulary), 64),
            jaxrnn.Stack.init(keys[1], jaxrnn.GRU, 64, (256, 256), dropout=0.15),
            jaxrnn.Dropout(0.15),
            jaxrnn.Linear.init(keys[2], 256, len(vocabulary)),
        )
    )
    return Recipe(model, language_model.loss, batches, 4000, 6e-3, 0.15, test, language_model.loss)
