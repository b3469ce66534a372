"""Compiling for an H100 that is not there. It takes JAX's CUDA plugin, but no driver."""

import functools
import importlib.metadata

import jax
import pytest
from jax.experimental import topologies

HAS_PLUGIN = any(d.name.replace("_", "-").startswith("jax-cuda") for d in importlib.metadata.distributions())
needs_plugin = pytest.mark.skipif(not HAS_PLUGIN, reason="needs JAX's CUDA plugin: make test-gpu")

KIB = 1024
# The SXM board's data sheet, in the fields of XLA's GpuTargetConfigProto.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 64 * KIB,
    "registers_per_core_limit": 64 * KIB,
    "shared_memory_per_block": 48 * KIB,
    "shared_memory_per_block_optin": 227 * KIB,
    "shared_memory_per_core": 228 * KIB,
    "l2_cache_size": 50 * KIB**2,
    "device_memory_size": 80 * KIB**3,
    "memory_bandwidth": 3_350_000_000_000,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 }",
}


@functools.cache
def device():
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    config = f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {{ {fields} }}'
    config += " dnn_version_info { major: 9 minor: 12 }"
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def compiled(function, *arguments, axis="only", **options):
    """`jax.jit(function, **options)`, compiled for arrays like `arguments` on a mesh with one `axis`."""
    placement = jax.sharding.NamedSharding(jax.sharding.Mesh([device()], (axis,)), jax.P())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=placement), arguments)
    return jax.jit(function, **options).lower(*shapes).compile()
