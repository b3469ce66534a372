"""From sequences of unequal length to arrays."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxrnn.cell import PyTree
from jaxrnn.checks import as_array, check_count, check_number


def pad(
    examples: Iterable[PyTree], *, length: int | None = None, value: float = 0, levels: PyTree = 1
) -> tuple[PyTree, PyTree]:
    """Stacks sequences into a NumPy array [batch, time, *features], and returns it with their lengths.

    A sequence is a list or an array. An example may be a tuple, a dict or another pytree of them; both
    results then have its structure. A number in it, such as a label, is stacked and has lengths `None`.

    Args:
        length: the size of the time axis; by default the longest length. Nothing is ever cut.
        value: what fills the rest.
        levels: how many axes are ragged, for all parts or for each. Sentences of words of letters have
            2, and their lengths are a pair, [batch] and [batch, words]. A vector of fixed size has 0.

    >>> ids, lengths = jaxrnn.pad([[4, 5, 6], [7]])
    >>> ids.tolist(), lengths.tolist()
    ([[4, 5, 6], [7, 0, 0]], [3, 1])
    >>> letters, (words, letters_per_word) = jaxrnn.pad([[[1, 2], [3]], [[4]]], levels=2)
    >>> letters.shape, letters_per_word.tolist()
    ((2, 2, 2), [[2, 1], [1, 0]])
    """
    length = None if length is None else check_count("length", length, 0)
    check_number("value", value.item() if isinstance(value, np.generic | jax.Array) else value)
    structure, parts = take_apart(examples, levels)
    padded = [_pad_part(rows, depth, length, value) for rows, depth in parts]
    return structure.unflatten(array for array, _ in padded), structure.unflatten(lengths for _, lengths in padded)


def listed(examples: Iterable[PyTree]) -> list[PyTree]:
    if isinstance(examples, Mapping):
        raise TypeError("examples must be a list with an entry for each example, but is a dict. Zip its columns.")
    return list(examples)


def take_apart(examples: Iterable[PyTree], levels: PyTree) -> tuple[Any, list[tuple[Sequence[Any], int]]]:
    """The structure of an example, and for each part of it the values in all examples and its ragged levels."""
    flat: list[Any] = [
        jax.tree.flatten(example, is_leaf=lambda node: isinstance(node, list)) for example in listed(examples)
    ]
    if not flat or not flat[0][0]:
        raise ValueError("There are no examples, or the first holds nothing. Pass a list of sequences.")
    first, structure = flat[0]
    for index, (_, other) in enumerate(flat):
        if other != structure:
            raise ValueError(
                f"Example {index} has the structure {other}, but the first has {structure}. "
                "A tuple is a structure: write a sequence as a list or an array."
            )
    if not any(map(_is_sequence, first)):
        _joined([first])  # which has a better message for text
        raise ValueError(
            "An example must hold a list or an array, but the first holds only numbers. Put one sequence in a list "
            "of its own; and write each as a list, since a tuple is a structure."
        )
    try:
        depths = jax.tree.leaves(jax.tree.broadcast(levels, structure.unflatten([0] * len(first))))
    except ValueError:
        raise ValueError(
            f"levels must be a number or have an example's structure, {structure}, not {levels}."
        ) from None
    depths = [check_count("levels", depth, 0) for depth in depths]
    parts = zip(*(leaves for leaves, _ in flat), strict=True)
    return structure, [(rows, depth * _is_sequence(rows[0])) for rows, depth in zip(parts, depths, strict=True)]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | range) or np.ndim(value) > 0


def _pad_part(items: Sequence[Any], depth: int, length: int | None, value: float) -> tuple[np.ndarray, Any]:
    """Goes down a level at a time, with `real` marking the places that the items of that level fill."""
    real, all_lengths = np.ones(len(items), bool), []
    for level in range(depth):
        if level:
            items = [item for row in items for item in row]
        if not all(map(_is_sequence, items)):
            raise ValueError(f"With levels={depth}, every value at depth {level + 1} must be a list or an array.")
        lengths = np.zeros(real.shape, np.int32)
        lengths[real] = [len(item) for item in items]
        longest = int(lengths.max(initial=0))
        if length is not None and not level:
            if length < longest:
                raise ValueError(f"length is {length}, but a sequence has {longest} steps. Cut it yourself first.")
            longest = length
        real = np.arange(longest) < lengths[..., None]
        all_lengths.append(lengths)
    values = _joined(items) if depth else _joined([items])
    if values.dtype.kind != "f" and not (float(value).is_integer() and np.array(value).astype(values.dtype) == value):
        raise ValueError(f"value is {value}, which the sequences' type, {values.dtype}, cannot hold.")
    padded = np.full((*real.shape, *values.shape[1:]), value, values.dtype)
    padded[real] = values
    return padded, tuple(all_lengths) if depth > 1 else next(iter(all_lengths), None)


def _joined(rows: Sequence[Any]) -> np.ndarray:
    # An empty list has no type or features of its own, so it must not decide them.
    typed = [row for row in rows if len(row)] or [row for row in rows if hasattr(row, "dtype")]
    typed = [as_array("A sequence", row) if isinstance(row, np.ma.MaskedArray) else row for row in typed]
    try:
        values = np.concatenate(typed or [np.zeros(0, np.int32)])
    except ValueError as error:
        raise ValueError(
            f"The steps of the sequences differ in shape ({error}). For sequences of sequences, pass levels=2; "
            "write an example with several parts as a tuple, (sequence, label)."
        ) from None
    if values.dtype.kind in "USO":
        odd = next((item for item in values.ravel().tolist() if not isinstance(item, int | float)), values.dtype)
        raise TypeError(f"Sequences must hold numbers, but hold {odd!r}. Encode text with a Vocabulary.")
    return values
