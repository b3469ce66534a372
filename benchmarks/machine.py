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
_PACKAGES += ("jax-cuda12-plugin", "jax-cuda13-plugin", "nvidia-cudnn-cu12", "nvidia-cudnn-cu13", "libtpu")
# Built-in cells widen their weights, so a half precision must be asked for as well.
_MATMULS = {"float32": "highest", "bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}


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
        "runtime": device.client.platform_version,
        "cores": cores(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": versions,
    }


@contextlib.contextmanager
def precision(dtype: str, tf32: bool = False) -> Iterator[None]:
    """Makes JAX compute in `dtype`: it needs leave for float64, and accelerators round float32 matmuls unless told."""
    matmuls = None if tf32 or jax.default_backend() == "cpu" else _MATMULS.get(dtype)
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision(matmuls):
        yield


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
