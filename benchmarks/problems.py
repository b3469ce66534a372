"""What there is to compute, in NumPy, so that every library starts from the same numbers."""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]

GATES = {"elman": 1, "gru": 3, "lstm": 4, "mgu": 2, "peephole_lstm": 4, "layer_norm_lstm": 4}
# The square matrices that a step multiplies by.
MODERN = {"PeepholeLSTM": 8, "ProjectedLSTM": 9, "LayerNormLSTM": 8, "SLSTM": 8, "IndRNN": 1, "MinGRU": 2, "MinLSTM": 3}
MODERN |= {"LRU": 5, "attention": 10}
LINEAR = ("MinGRU", "MinLSTM", "LRU")
MEMORY_LENGTH = 30  # vectors that the attention decoder looks at
BUILT_IN = ("elman", "gru", "lstm")
LEARNING_RATE, WEIGHT_DECAY, CLIP_NORM = 1e-3, 0.1, 1.0


def state_count(cell: str) -> int:
    """How many vectors the cell's state has. The first is its output."""
    return 2 if cell.endswith("lstm") else 1


def draw_cell(rng: np.random.Generator, cell: str, inputs: int, width: int, leading: tuple[int, ...] = ()) -> Arrays:
    """Weights in jaxrnn's layout, small enough that rounding errors shrink from step to step."""

    def normal(scale: float, *shape: int) -> np.ndarray:
        return scale * rng.standard_normal((*leading, *shape), np.float32)

    gates = GATES[cell] * width
    weights = {
        "input_weight": normal(inputs**-0.5, inputs, gates),
        "state_weight": normal(0.5 * width**-0.5, width, gates),
        "bias": normal(0.1, gates),
    }
    if cell == "gru":
        weights["candidate_bias"] = normal(0.1, width)
    if cell == "mgu":
        weights["forget_weight"], weights["candidate_weight"] = np.split(weights.pop("state_weight"), 2, -1)
    if cell == "peephole_lstm":
        weights["peephole"] = normal(0.1, 3 * width)
    if cell == "layer_norm_lstm":
        weights |= {"gate_gain": 1 + normal(0.1, gates), "memory_gain": 1 + normal(0.1, width)}
    return weights


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One cell over one batch. The gradient is that of the sum of squared outputs, for weights and inputs."""

    cell: str
    batch: int
    steps: int
    width: int
    inputs: int
    mode: Literal["forward", "gradient", "encode"] = "gradient"
    dtype: str = "float32"
    reset_rate: float = 0.0
    # With "examples" each row gets its own gradient; with "models" `members` sets of weights share the batch.
    mapped: Literal["examples", "models"] | None = None
    members: int = 1
    # Who wrote the cell that jaxrnn runs through `as_cell`. The peers run the same equations in any case.
    author: Literal["user", "flax", "equinox"] | None = None
    tf32: bool = False  # whether a GPU may round the factors of float32 matmuls, as JAX and cuDNN do by default

    @property
    def name(self) -> str:
        words = [
            self.author,
            self.cell,
            f"b{self.batch} t{self.steps} h{self.width}",
            self.inputs != self.width and f"in{self.inputs}",
            self.reset_rate and f"{self.reset_rate:.0%} resets",
            {None: None, "examples": "per example", "models": f"{self.members} models"}[self.mapped],
            self.dtype != "float32" and self.dtype,
            self.tf32 and "tf32",
        ]
        return " ".join(str(word) for word in words if word)

    @property
    def tokens(self) -> int:
        return self.members * self.batch * self.steps

    @property
    def flops(self) -> int:
        """Those of the matmuls alone. A gradient has two more for each one of the forward pass."""
        passes = 3 if self.mode == "gradient" else 1
        return passes * 2 * self.tokens * (self.inputs + self.width) * GATES[self.cell] * self.width

    @functools.cached_property
    def weights(self) -> Arrays:
        leading = (self.members,) if self.mapped == "models" else ()
        return draw_cell(np.random.default_rng(0), self.cell, self.inputs, self.width, leading)

    @functools.cached_property
    def xs(self) -> np.ndarray:
        """[time, batch, inputs]"""
        return np.random.default_rng(1).standard_normal((self.steps, self.batch, self.inputs), np.float32)

    @functools.cached_property
    def resets(self) -> np.ndarray | None:
        """[time, batch]"""
        return np.random.default_rng(2).random((self.steps, self.batch)) < self.reset_rate if self.reset_rate else None


@dataclasses.dataclass(frozen=True)
class Modern(Recurrence):
    """One of `MODERN`, with jaxrnn's own weights. No other library has them all, so the peer is `lax.scan`."""

    @property
    def flops(self) -> int:
        attention = 2 * MEMORY_LENGTH * (self.cell == "attention")
        passes = 3 if self.mode == "gradient" else 1
        return passes * 2 * self.tokens * self.width * (MODERN[self.cell] * self.width + attention)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step at batch 1, from a given state, with the weights as arguments."""

    cell: str
    width: int
    mode: Literal["in jit", "outside jit"]
    dtype: str = "float32"

    tokens, tf32 = 1, False

    @property
    def name(self) -> str:
        return f"{self.cell} h{self.width}"

    @property
    def flops(self) -> int:
        return 4 * GATES[self.cell] * self.width**2

    @functools.cached_property
    def weights(self) -> Arrays:
        return draw_cell(np.random.default_rng(0), self.cell, self.width, self.width)

    @functools.cached_property
    def x(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((1, self.width), np.float32)

    @functools.cached_property
    def state(self) -> tuple[np.ndarray, ...]:
        return tuple(np.random.default_rng(2).standard_normal((state_count(self.cell), 1, self.width), np.float32))


class Batch(NamedTuple):
    """`ids` and `labels` are [time, batch], as long as the longest row. Full rows have no `lengths`."""

    ids: np.ndarray
    labels: np.ndarray
    lengths: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Training:
    """A training step for each batch of `lengths`: embedding, cells, linear head, cross-entropy, clipping, AdamW.

    A one-directional network hands its state from each batch to the next, as a language model does.
    """

    cell: str
    lengths: tuple[tuple[int, ...], ...]
    vocabulary: int
    embedding: int
    width: int
    classes: int
    depth: int = 1
    directions: int = 1
    dtype: str = "float32"

    mode, tf32 = "training", False

    @property
    def batch(self) -> int:
        return len(self.lengths[0])

    @property
    def ragged(self) -> bool:
        return len(set(np.ravel(self.lengths))) > 1

    @property
    def name(self) -> str:
        steps = f"t{np.min(self.lengths)}-{np.max(self.lengths)}" if self.ragged else f"t{self.lengths[0][0]}"
        return f"{self.depth}x {'bi' * (self.directions - 1)}{self.cell} b{self.batch} {steps} h{self.width}"

    @property
    def tokens(self) -> int:
        return int(np.sum(self.lengths))

    @property
    def input_sizes(self) -> list[int]:
        return [self.embedding] + [self.directions * self.width] * (self.depth - 1)

    @property
    def flops(self) -> int:
        """Those of the matmuls on real tokens, so that work on padding counts for nothing."""
        cells = sum(size + self.width for size in self.input_sizes) * GATES[self.cell] * self.width
        return 6 * self.tokens * self.directions * (cells + self.width * self.classes)

    @functools.cached_property
    def weights(self) -> dict:
        """`table`, `head` and `head_bias`, and a cell's weights in `layers[depth][direction]`."""
        rng, features = np.random.default_rng(0), self.directions * self.width
        return {
            "table": rng.standard_normal((self.vocabulary, self.embedding), np.float32),
            "layers": [
                [draw_cell(rng, self.cell, size, self.width) for _ in range(self.directions)]
                for size in self.input_sizes
            ],
            "head": features**-0.5 * rng.standard_normal((features, self.classes), np.float32),
            "head_bias": 0.1 * rng.standard_normal(self.classes, np.float32),
        }

    @functools.cached_property
    def batches(self) -> list[Batch]:
        rng = np.random.default_rng(1)
        return [
            Batch(
                rng.integers(self.vocabulary, size=(max(lengths), self.batch), dtype=np.int32),
                rng.integers(self.classes, size=(max(lengths), self.batch), dtype=np.int32),
                np.array(lengths, np.int32) if self.ragged else None,
            )
            for lengths in self.lengths
        ]


Problem = Recurrence | Step | Training


def precision(problem: Problem) -> str:
    return "tf32" if problem.tf32 else problem.dtype
