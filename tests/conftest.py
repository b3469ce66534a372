"""Settings for every test: strict promotion, four CPU devices, and no randomness that differs between runs.

Tests run on the CPU unless JAX_PLATFORMS names another platform first, as `python -m benchmarks.device` does.
"""

import os
import sys
from pathlib import Path

import hypothesis
import jax
import pytest

sys.path.insert(0, str(Path(__file__).parent))  # for `import catalog`, `import oracles` and `import support`

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

os.environ["JAX_PLATFORMS"] = platforms = os.environ.get("JAX_PLATFORMS") or "cpu"  # for subprocesses too
jax.config.update("jax_platforms", platforms)

if not platforms.startswith("cpu"):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # pytest's workers share the device
    jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances are those of float32
elif "XLA_FLAGS" not in os.environ:  # XLA_FLAGS="" runs the tests on fully optimised code
    # Nearly all the time goes into compiling tiny programs, and these flags make that two to four times as quick.
    # Together they miscompile a rare lax.scan, which the soak would meet.
    is_hasty = jax.__version_info__ < (0, 11) and not os.environ.get("JAXRNN_SOAK")
    older = " --xla_cpu_use_fusion_emitters=false" if is_hasty else ""
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0" + older
    jax.device_get(jax.jit(abs)(1))  # XLA reads its flags once, so subprocesses need not inherit them
    del os.environ["XLA_FLAGS"]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"


def pytest_configure(config):
    config.option.importmode = "importlib"  # so that two folders may hold files of one name
    config.addinivalue_line("markers", "standard_promotion: runs with JAX's default rank and dtype promotion")
    config.addinivalue_line("markers", "float64: runs with 64-bit types enabled")


@pytest.fixture(autouse=True)
def _marked_settings(request):
    """Changes the global settings, since JAX's context managers do not reach other threads."""
    changes = {}
    if request.node.get_closest_marker("standard_promotion"):
        changes |= {"jax_numpy_rank_promotion": "allow", "jax_numpy_dtype_promotion": "standard"}
    if request.node.get_closest_marker("float64"):
        changes |= {"jax_enable_x64": True}
    before = {name: getattr(jax.config, name) for name in changes}
    for name, value in changes.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)
