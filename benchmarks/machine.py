"""The device and the software that a run was made on."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

_PACKAGES = ("jaxrnn", "jax", "jaxlib", "llvmlite", "flax", "optax", "equinox", "torch", "onnxruntime", "numpy")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "device": _processor() if device.platform == "cpu" else device.device_kind,
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


@contextlib.contextmanager
def precision(dtype: str) -> Iterator[None]:
    """Makes JAX compute in `dtype`: it needs leave for float64, and accelerators round float32 matmuls unless told."""
    exact = dtype == "float32" and jax.default_backend() != "cpu"
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest" if exact else None):
        yield


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
