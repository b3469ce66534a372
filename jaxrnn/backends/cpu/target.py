"""The processor that kernels are built for."""

from __future__ import annotations

import dataclasses
import functools
import os

import llvmlite.binding as llvm

LINE = 64  # bytes in a cache line


@dataclasses.dataclass(frozen=True)
class Target:
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # vector registers

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        vector_bytes, registers = 64, 32
    elif features.get("avx"):
        vector_bytes, registers = 32, 16
    else:
        vector_bytes, registers = 16, 16 if features.get("sse2") else 32
    return Target(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
