"""The workloads. A shape is (batch, steps, width, input size)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import sentences
from benchmarks.problems import BUILT_IN, LINEAR, MODERN, Modern, Problem, Recurrence, Step, Training

Shape = tuple[int, int, int, int]

RACES = {
    "grid": "Elman, GRU and LSTM at common sizes, and at odd ones",
    "wide": "the same from batch 1 to 256 and width 8 to 1024, with inputs unlike the width",
    "tagger": "four training steps of a two-layer bidirectional tagger on ragged batches",
    "language": "a training step of the example's language model",
    "rl": "a gradient with resets, as in reinforcement learning",
    "custom": "gradients of users' cells, through as_cell",
    "modern": "the newer cells and an attention decoder, against their equations in a hand-written loop",
    "tiny": "tiny states over 10,000 steps, in float32 and float64",
    "vmap": "per-example gradients, and an ensemble of 8 models",
    "step": "one step at batch 1, inside and outside jit, against the same equations under jit",
}

GRID = [
    (1, 1000, 32, 32),
    (1, 1000, 128, 128),
    (8, 500, 64, 64),
    (32, 128, 128, 128),
    (64, 100, 256, 256),
    (32, 100, 512, 512),
    (7, 131, 100, 100),
    (20, 35, 650, 650),
]
WIDE = [
    (256, 100, 8, 3),
    (3, 300, 23, 40),
    (256, 32, 128, 17),
    (16, 64, 200, 600),
    (1, 50, 1024, 80),
    (48, 16, 1024, 256),
]
TARGET = [(16, 512, 64, 64), (64, 512, 256, 256), (64, 512, 512, 512), (32, 1024, 128, 128)]
TARGET_PRECISIONS = [("bfloat16", False), ("float32", False), ("float32", True)]
TINY = [("elman", 3), ("gru", 8), ("lstm", 16)]
CUSTOM_SHAPES = [(4, 200, 64, 64), (32, 100, 128, 128)]
CUSTOM_CELLS: list[tuple[Any, str]] = [
    ("user", "layer_norm_lstm"),
    ("user", "peephole_lstm"),
    ("user", "mgu"),
    ("flax", "lstm"),
    ("equinox", "gru"),
]


def language_model(batch: int = 32, steps: int = 64, **changes: Any) -> Training:
    sizes: dict[str, Any] = {"vocabulary": 65, "embedding": 64, "width": 256, "classes": 65}
    return Training("lstm", ((steps,) * batch,), **(sizes | changes))


def tagger(lengths: tuple[tuple[int, ...], ...], depth: int, dtype: str) -> Training:
    sizes: dict[str, Any] = {"vocabulary": 10_000, "embedding": 64, "width": 128, "classes": 17}
    return Training("lstm", lengths, **sizes, depth=depth, directions=2, dtype=dtype)


def problems(suite: str, dtype: str, sentence_lengths: list[int]) -> Iterator[Problem]:
    match suite:
        case "grid" | "wide":
            for cell in BUILT_IN:
                yield from _both_passes(cell, GRID if suite == "grid" else WIDE, dtype)
        case "tagger":
            yield tagger(sentences.batches(sentence_lengths, 4, 32), 2, dtype)
        case "language":
            yield language_model(dtype=dtype)
        case "rl":
            for cell in "gru", "lstm":
                yield Recurrence(cell, 128, 128, 256, 256, dtype=dtype, reset_rate=0.03)
        case "custom":
            for author, cell in CUSTOM_CELLS:
                for shape in CUSTOM_SHAPES:
                    yield Recurrence(cell, *shape, dtype=dtype, author=author)
        case "modern":
            for cell in MODERN:
                for shape in CUSTOM_SHAPES:
                    modes = ("forward", "gradient") if cell in LINEAR else ("gradient",)
                    yield from (Modern(cell, *shape, mode, dtype) for mode in modes)
        case "tiny":
            for precision in ("float32", "float64") if dtype == "float32" else (dtype,):
                for cell, width in TINY:
                    yield from _both_passes(cell, [(1, 10_000, width, width)], precision)
        case "vmap":
            for cell in "gru", "lstm":
                yield Recurrence(cell, 32, 64, 64, 64, dtype=dtype, mapped="examples")
                yield Recurrence(cell, 16, 64, 64, 64, dtype=dtype, mapped="models", members=8)
        case "step":
            for cell, width in ("gru", 64), ("lstm", 128), ("lstm", 512):
                yield Step(cell, width, "in jit", dtype)
                yield Step(cell, width, "outside jit", dtype)


def target() -> Iterator[Recurrence]:
    """Shapes and precisions change together, so that a run that is cut short has met some of each."""
    # Their numbers have no common factor, so every pair comes once.
    pairs = zip(TARGET * len(TARGET_PRECISIONS), TARGET_PRECISIONS * len(TARGET), strict=True)
    for shape, (dtype, tf32) in pairs:
        yield from (Recurrence(cell, *shape, dtype=dtype, tf32=tf32) for cell in ("lstm", "gru"))
        yield Recurrence("peephole_lstm", *shape, dtype=dtype, author="user", tf32=tf32)


def _both_passes(cell: str, shapes: Sequence[Shape], dtype: str) -> Iterator[Recurrence]:
    for shape in shapes:
        yield Recurrence(cell, *shape, "forward", dtype)
        yield Recurrence(cell, *shape, "gradient", dtype)
