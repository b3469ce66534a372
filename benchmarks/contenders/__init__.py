"""One module for each library. Its `entries(problem)` yields every way in which it might be fastest."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Iterable

from benchmarks.entry import Entry
from benchmarks.problems import Modern, Problem

OURS = "jaxrnn"
PEERS = ("torch", "torch-compile", "flax", "lax", "onnxruntime")

# The module under this package, the function in it, and the packages that it needs.
_SOURCES = {
    OURS: ("ours", "entries", ()),
    "scan": ("ours", "scan_entries", ()),
    "graphs": ("ours", "graph_entries", ()),
    "kernel": ("ours", "kernel_entries", ()),
    "checkpoint": ("ours", "checkpoint_entries", ()),
    "torch": ("pytorch", "entries", ("torch",)),
    "torch-compile": ("pytorch", "compiled_entries", ("torch",)),
    "flax": ("linen", "entries", ()),
    "lax": ("handwritten", "entries", ()),
    "onnxruntime": ("onnx_runtime", "entries", ("onnx", "onnxruntime")),
}


def obstacle(name: str, platform: str) -> str | None:
    """Why the contender cannot take part on JAX's `platform`."""
    module, _, packages = _SOURCES[name]
    for package in packages:
        if importlib.util.find_spec(package) is None:
            return f"{package} is not installed"
    if packages and not importlib.import_module(f"{__name__}.{module}").supports(platform):
        return f"it cannot use this {platform.upper()}"
    return None


def entries(names: Iterable[str], problem: Problem) -> list[Entry]:
    if isinstance(problem, Modern):
        modern = importlib.import_module(f"{__name__}.modern")
        return [entry for name in names for entry in modern.entries(name, problem)]
    found: list[Entry] = []
    for name in names:
        module, function, _ = _SOURCES[name]
        found.extend(getattr(importlib.import_module(f"{__name__}.{module}"), function)(problem))
    return found
