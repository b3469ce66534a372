"""Text to ids and back."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import pathlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike

from jaxrnn.checks import as_array, check_count, shown

Unit = Literal["character", "word"]
RESERVED = ("<unk>", "<s>", "</s>")
FORMAT = "jaxrnn vocabulary 1"


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Numbers `tokens` from 3 on; 0, 1 and 2 are the ids `unknown`, `start` and `stop`.

    Text is a string or a list of tokens, and is read in Unicode's composed form (NFC). A string is cut
    into characters, or into words at white space, where a line end is a word. The word `<unk>` is unknown.

    >>> vocabulary = jaxrnn.language.Vocabulary.build("to be or not to be", unit="word")
    >>> vocabulary.encode("to be happy").tolist()
    [4, 3, 0]
    >>> vocabulary.decode([4, 3, 0])
    'to be <unk>'
    """

    tokens: tuple[str, ...] = dataclasses.field(repr=False)
    unit: Unit = "character"

    unknown: ClassVar[int] = 0
    start: ClassVar[int] = 1
    stop: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if self.unit not in ("character", "word"):
            raise ValueError(f'unit must be "character" or "word", but is {self.unit!r}.')
        if isinstance(self.tokens, Mapping | Set):
            raise TypeError(
                f"tokens are numbered in order from {len(RESERVED)}, so they must be a list, but are a "
                f"{type(self.tokens).__name__}, whose own ids or order would not be kept."
            )
        object.__setattr__(self, "tokens", tuple(self.split(self.tokens)))
        for token, count in collections.Counter(self.tokens).most_common(1):
            if count > 1:
                raise ValueError(f"tokens must differ, but {token!r} comes {count} times. Use Vocabulary.build.")

    @classmethod
    def build(
        cls,
        texts: str | Iterable[str | Iterable[str]],
        *,
        unit: Unit = "character",
        min_count: int = 1,
        max_size: int | None = None,
    ) -> Vocabulary:
        """The tokens that one text, or several, use `min_count` times or more, commonest first.

        `max_size` bounds `len(vocabulary)`, reserved ids included.
        """
        if max_size is not None and check_count("max_size", max_size, 0) < len(RESERVED):
            raise ValueError(f"max_size must leave room for the {len(RESERVED)} reserved ids, but is {max_size}.")
        if not isinstance(texts, Iterable) or isinstance(texts, bytes):
            raise TypeError(f"texts must be a string or several, but is {shown(texts)}. Read a file with read_text.")
        split = cls((), unit).split
        counts = collections.Counter(t for text in ([texts] if isinstance(texts, str) else texts) for t in split(text))
        del counts[RESERVED[cls.unknown]]
        tokens = sorted((t for t, count in counts.items() if count >= min_count), key=lambda t: (-counts[t], t))
        return cls(tuple(tokens[: max_size and max_size - len(RESERVED)]), unit)

    def __len__(self) -> int:
        return len(RESERVED) + len(self.tokens)

    def split(self, text: str | Iterable[str]) -> list[str]:
        """The tokens of `text`."""
        if isinstance(text, str):
            text = unicodedata.normalize("NFC", text)
            return list(text) if self.unit == "character" else re.findall(r"\S+|\n", text)
        try:
            return [unicodedata.normalize("NFC", token) for token in text]
        except TypeError:
            raise TypeError(f"Text must be a string or a list of strings, but is {text!r:.60}.") from None

    def encode(self, text: str | Iterable[str], *, stop: bool = False) -> np.ndarray:
        """The ids of `text`, followed by the id `stop` if asked."""
        tokens = self.split(text)
        if isinstance(text, str) and 2 * self._compounds > len(self.tokens):
            raise ValueError(
                f"encode would cut this string into {self.unit}s, but most of the vocabulary's tokens are longer. "
                'Pass a list of tokens, cut as for Vocabulary.build, or build the vocabulary with unit="word".'
            )
        if tokens and not self._compounds and all(map(self._is_compound, tokens)):
            raise ValueError(
                f"encode takes one text, but got a list of texts, each of several {self.unit}s, which would all be "
                "unknown. Encode each, and join the results with jaxrnn.pad."
            )
        ids = [self._ids.get(token, self.unknown) for token in tokens]
        return np.array([*ids, self.stop] if stop else ids, np.int32)

    def decode(self, ids: ArrayLike) -> str:
        """The text of one sequence of ids, up to its first `stop` and without any `start`."""
        row = np.asarray(as_array("ids, such as the tokens that generate returns,", ids))
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iu"):
            raise ValueError(f"decode takes one row of integer ids, but got {row.dtype} of shape {row.shape}.")
        row = row[(np.cumsum(row == self.stop) == 0) & (row != self.start)]
        for bad in row[(row < 0) | (row >= len(self))][:1]:
            raise ValueError(f"ids must be in 0..{len(self) - 1}, but got {bad}. Decoding gives -1 for NaN logits.")
        tokens = [RESERVED[i] if i < len(RESERVED) else self.tokens[i - len(RESERVED)] for i in row.tolist()]
        return "".join(tokens) if self.unit == "character" else re.sub(" ?\n ?", "\n", " ".join(tokens))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the vocabulary as JSON."""
        content = {"format": FORMAT, "unit": self.unit, "tokens": self.tokens}
        pathlib.Path(path).write_bytes(json.dumps(content, ensure_ascii=False).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Reads what `save` wrote."""
        try:
            match json.loads(pathlib.Path(path).read_bytes()):
                case {"format": found, "unit": unit, "tokens": list(tokens)} if found == FORMAT:
                    return cls(tuple(tokens), unit)
            raise ValueError(f'it needs "format": "{FORMAT}", a "unit" and a list of "tokens".')
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not a file that Vocabulary.save wrote: {error}") from None

    def _is_compound(self, token: str) -> bool:
        return token != RESERVED[self.unknown] and len(self.split(token)) > 1

    @functools.cached_property
    def _compounds(self) -> int:
        """How many tokens `split` would cut further, as it does those of another tokeniser."""
        return sum(map(self._is_compound, self.tokens))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens, len(RESERVED))}
