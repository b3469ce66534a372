"""Three ways to cut data into batches of few shapes. None of them leaves anything out."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxrnn.cell import PyTree
from jaxrnn.checks import as_array, check_count
from jaxrnn.training.padding import listed, pad, take_apart


class Batches:
    """Batches that can be gone through many times, in a new order each time if they are shuffled.

    `len` is their number. `batches(epoch)` gives one pass, and always the same for that epoch, which is
    how `fit` resumes.

    >>> batches = jaxrnn.training.sliding_windows(jnp.arange(10), 3, 1, 4)
    >>> len(batches), len(list(batches(0)))
    (2, 2)
    """

    def __init__(self, count: int, one_pass: Callable[[int], Iterator[Any]]) -> None:
        self._count, self._one_pass, self._epochs = count, one_pass, itertools.count()

    def __len__(self) -> int:
        return self._count

    def __call__(self, epoch: int) -> Iterator[Any]:
        return self._one_pass(epoch)

    def __iter__(self) -> Iterator[Any]:
        return self(next(self._epochs))


def bucketed_batches(
    examples: Iterable[PyTree],
    batch_size: int,
    *,
    buckets: int = 4,
    shuffle: bool = True,
    seed: int = 0,
    levels: PyTree = 1,
) -> Batches:
    """Batches `(arrays, lengths)`, as from `pad`, of examples that are close in length.

    The examples are sorted into at most `buckets` groups, placed to save padding. Each group has one
    shape and so costs one compilation; a single smaller batch holds the remainder.

    >>> batches = jaxrnn.training.bucketed_batches([[1], [2, 2, 2], [3], [4, 4]], 2, shuffle=False)
    >>> [ids.tolist() for ids, lengths in batches]
    [[[1], [3]], [[4, 4, 0], [2, 2, 2]]]
    """
    check_count("batch_size", batch_size, 1)
    check_count("buckets", buckets, 1)
    examples = listed(examples)
    sizes = np.zeros(len(examples), int)
    for rows, depth in take_apart(examples, levels)[1]:
        sizes += [len(row) for row in rows] if depth else 0
    order = np.argsort(sizes, kind="stable")
    longest = np.maximum.reduceat(sizes[order], np.arange(0, len(order), batch_size))
    groups = np.split(order, [cut * batch_size for cut in _cuts(longest, buckets)])
    padded = [pad([examples[index] for index in group], levels=levels) for group in groups]

    def take(group: int, rows: np.ndarray) -> PyTree:
        return jax.tree.map(lambda array: array[rows], padded[group])

    return _in_batches([len(group) for group in groups], batch_size, shuffle, seed, take)


def stream_windows(stream: PyTree, batch_size: int, steps: int) -> Batches:
    """Batches `(inputs, targets, lengths)` over one long stream, for truncated backpropagation through time.

    `stream` is [time, *features], or a pytree of such. It is cut into `batch_size` rows, and row i of a
    batch goes on from row i of the batch before, so the state can be carried. `targets` is `inputs` one
    step later. Only the last batch is padded.

    >>> [inputs.tolist() for inputs, _, _ in jaxrnn.training.stream_windows(jnp.arange(9), 2, 2)]
    [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    """
    check_count("batch_size", batch_size, 1)
    check_count("steps", steps, 1)
    stream, time = _as_series("stream", stream, 2)
    edges = np.arange(batch_size + 1) * (time - 1) // batch_size
    offsets = range(0, np.diff(edges).max(), steps)

    def window(offset: int) -> tuple[PyTree, PyTree, np.ndarray]:
        places = np.minimum(edges[:-1, None] + offset + np.arange(steps), edges[1:, None] - 1)
        lengths = np.clip(np.diff(edges) - offset, 0, steps).astype(np.int32)
        return _at(stream, places), _at(stream, places + 1), lengths

    return Batches(len(offsets), lambda _: map(window, offsets))


def sliding_windows(
    series: PyTree, past: int, future: int, batch_size: int, *, stride: int = 1, shuffle: bool = True, seed: int = 0
) -> Batches:
    """Batches `(inputs, targets)` of `past` steps and the `future` steps after them, one every `stride` steps.

    `series` is [time, *features], or a pytree of such. Windows are copied only when their batch is due.

    >>> ((inputs, targets),) = jaxrnn.training.sliding_windows(jnp.arange(4), 2, 1, 8, shuffle=False)
    >>> inputs.tolist(), targets.tolist()
    ([[0, 1], [1, 2]], [[2], [3]])
    """
    for name, count in ("past", past), ("future", future), ("batch_size", batch_size), ("stride", stride):
        check_count(name, count, 1)
    series, time = _as_series("series", series, past + future)

    def take(_: int, rows: np.ndarray) -> tuple[PyTree, PyTree]:
        places = stride * rows[:, None] + np.arange(past + future)
        return _at(series, places[:, :past]), _at(series, places[:, past:])

    return _in_batches([(time - past - future) // stride + 1], batch_size, shuffle, seed, take)


def _in_batches(
    sizes: list[int], batch_size: int, shuffle: bool, seed: int, take: Callable[[int, np.ndarray], Any]
) -> Batches:
    """`take(group, rows)` for all rows of each group, where `sizes` counts the rows."""
    seed = check_count("seed", seed, 0)
    starts = [(group, start) for group, size in enumerate(sizes) for start in range(0, size, batch_size)]

    def one_pass(epoch: int) -> Iterator[Any]:
        arrange: Any = np.random.default_rng([seed, epoch]).permutation if shuffle else np.arange
        rows = [arrange(size) for size in sizes]
        for group, start in (starts[index] for index in arrange(len(starts))):
            yield take(group, rows[group][start : start + batch_size])

    return Batches(len(starts), one_pass)


def _cuts(longest: np.ndarray, buckets: int) -> list[int]:
    """Cuts batches that are sorted by their `longest` length into groups, each time where it saves most padding."""
    edges, places = [0, len(longest)], np.arange(len(longest))
    while len(edges) <= buckets:
        group = np.searchsorted(edges, places, side="right")
        first, last = np.take(edges, group - 1), np.take(edges, group) - 1
        saved = (places + 1 - first) * (longest[last] - longest)
        if not saved.any():
            break
        bisect.insort(edges, int(saved.argmax()) + 1)
    return edges[1:-1]


def _as_series(name: str, series: PyTree, least: int) -> tuple[PyTree, int]:
    def on_host(part: Any) -> np.ndarray:
        return np.asarray(as_array(name, part) if isinstance(part, np.ma.MaskedArray) else part)

    series = jax.tree.map(on_host, series, is_leaf=lambda node: isinstance(node, list))
    arrays = jax.tree.leaves(series)
    if any(array.dtype.kind in "USO" for array in arrays):
        raise TypeError(f"{name} must hold only numbers. Encode text with a Vocabulary, and leave out dates.")
    times = {len(array) if array.ndim else 0 for array in arrays}
    if len(times) != 1 or min(times) < least:
        shapes = jax.tree.map(np.shape, series)
        raise ValueError(
            f"{name} must lead with one time axis of at least {least} steps, but has shape {shapes!s:.80}."
        )
    return series, min(times)


def _at(series: PyTree, places: np.ndarray) -> PyTree:
    return jax.tree.map(lambda array: array[places], series)
