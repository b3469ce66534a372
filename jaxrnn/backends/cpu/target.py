"""The processor that kernels are built for."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import pathlib

import llvmlite.binding as llvm

LINE = 64  # bytes in a cache line
QUOTA = pathlib.Path("/sys/fs/cgroup/cpu.max")  # a container's processor time in each period, and the period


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
    if not features.get("sse2"):
        # Every 64-bit Arm processor has NEON and fused multiply-adds, so all of them get the one code that is tested.
        return Target("generic", "", vector_bytes=16, registers=32)
    vector_bytes, registers = (64, 32) if features.get("avx512f") else (32, 16) if features.get("avx") else (16, 16)
    return Target(llvm.get_host_cpu_name(), features.flatten(), vector_bytes, registers)


def cores() -> int:
    """The threads that can work at once: no more than the process's cores, XLA's pool or a container's quota."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ.get("PJRT_NPROC") or os.environ["NPROC"]))
    with contextlib.suppress(OSError, ValueError):  # with no quota, the time is "max"
        time, period = map(int, QUOTA.read_text().split())
        limits.append(-(-time // period))
    return max(1, min(limits))
