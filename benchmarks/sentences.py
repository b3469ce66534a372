"""The sentence lengths that the tagger is trained on."""

from __future__ import annotations

import gzip
from pathlib import Path

import numpy as np


def read_lengths(path: Path) -> list[int]:
    """The number of words in each sentence of a CoNLL-U file, which may be gzipped."""
    data = path.read_bytes()
    lines = (gzip.decompress(data) if path.suffix == ".gz" else data).decode().split("\n")
    lengths: list[int] = []
    for line in lines:
        index, tab, _ = line.partition("\t")
        if tab and index.isdecimal():  # not a comment, a multiword token or an empty node
            if index == "1" or not lengths:
                lengths.append(0)
            lengths[-1] += 1
    if not lengths:
        raise ValueError(f"{path} has no sentences in the CoNLL-U format.")
    return lengths


def typical_lengths() -> list[int]:
    """Lengths like those of the English Web Treebank's training set: 16 words on average, with a long tail."""
    return (1 + np.random.default_rng(2).negative_binomial(1.7, 0.1, 10_000)).tolist()


def batches(lengths: list[int], count: int, size: int) -> tuple[tuple[int, ...], ...]:
    """Batches drawn at random, as from a shuffled corpus."""
    return tuple(map(tuple, np.random.default_rng(0).choice(lengths, (count, size)).tolist()))
