"""Compiling once, from several threads, and across processes."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import oracles
import pytest
from support import assert_close, drawn, normal

import jaxrnn


def eager_gradient(model, xs):
    return jax.grad(lambda model: jaxrnn.scan(model, xs, lengths=np.int32([1, 2]))[1].sum())(model)


@pytest.mark.parametrize("run", [jaxrnn.scan, jaxrnn.step, jaxrnn.encode, eager_gradient], ids=lambda f: f.__name__)
def test_a_second_eager_call_compiles_nothing(run, caplog):
    def compiles(seed):
        model = jaxrnn.Stack((drawn(jaxrnn.Elman.init, 3, 9, seed=seed), jax.nn.relu))
        caplog.clear()
        with jax.log_compiles():
            run(model, normal(2, 4, 3, seed=seed))
        return [message for message in caplog.messages if message.startswith("Compiling")]

    assert compiles(0)
    assert not compiles(1)


def test_a_changed_static_field_is_not_served_from_the_cache():
    cell, xs = drawn(jaxrnn.Elman.init, 3, 5), normal(2, 4, 3)
    for variant in cell, cell.replace(activation=jax.nn.relu):
        assert_close(jaxrnn.scan(variant, xs), oracles.scan(variant, xs))


def test_threads_that_compile_and_run_one_kernel_at_once():
    cell, ready = drawn(jaxrnn.GRU.init, 2, 11), threading.Barrier(4)
    batches = [normal(rows, 4, 2) for rows in (1, 2, 3, 4)]

    def run(xs):
        traced = jax.jit(lambda xs: jaxrnn.scan(cell, xs, backend="kernel")).trace(xs)
        ready.wait(timeout=600)
        compiled = traced.lower().compile()
        return [jax.device_get(compiled(xs)) for _ in range(20)][-1]

    with ThreadPoolExecutor(4) as pool:
        for xs, results in zip(batches, pool.map(run, batches), strict=True):
            assert_close(results, oracles.scan(cell, xs))


FRESH_PROCESS = """
import sys
import jax, jaxrnn, numpy as np

assert "flax.nnx" not in sys.modules
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
cell = jaxrnn.Elman(np.ones((1, 1), np.float32), np.ones((1, 1), np.float32))
state, _ = jaxrnn.scan(cell, np.ones((2, 1), np.float32), backend="kernel")
print(any(hits), f"{np.asarray(state)[0]:.4f}")
"""


def test_a_fresh_process_avoids_flax_nnx_and_reuses_the_persistent_cache(tmp_path):
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    for is_cached in False, True:
        done = subprocess.run(
            [sys.executable, "-c", FRESH_PROCESS], env=os.environ | cache, capture_output=True, text=True
        )
        assert done.stdout.split() == [str(is_cached), f"{np.tanh(1 + np.tanh(1)):.4f}"], done.stderr
