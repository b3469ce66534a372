"""Executables outlive caches and travel between processes, and never reach machine code that was not made for them."""

import json
import subprocess
import sys

# Each process records whether each attempt gave the right result, or else its error.
START = """
import dataclasses, gc, importlib, json, pathlib, pickle, sys
import jax, jaxrnn, numpy as np
from jax.experimental import serialize_executable
from jaxrnn.backends.cpu import engine, target

folder, seen = pathlib.Path(sys.argv[1]), {}
jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
weight, xs = np.random.default_rng(0).standard_normal((2, 9, 9), np.float32) / 3

def compiled(steps=2):
    events.clear()
    cell = jaxrnn.Elman(weight, weight)
    return jax.jit(lambda xs: jaxrnn.scan(cell, xs[:steps], backend="kernel")[0]).lower(xs).compile()

def attempt(name, function, steps=2):
    h = np.zeros(9)
    for x in xs[:steps]:
        h = np.tanh((x + h) @ weight)
    try:
        seen[name] = np.allclose(function()(xs), h, atol=1e-5)
    except jax.errors.JaxRuntimeError as error:
        seen[name] = str(error)
    seen[name + " hits"] = sum(event.endswith("cache_hits") for event in events)

def shipped():
    return serialize_executable.deserialize_and_load(*pickle.loads((folder / "shipped").read_bytes()))
"""

FIRST = """
first = compiled()
(folder / "shipped").write_bytes(pickle.dumps(serialize_executable.serialize(first)))
for cached in [value for value in vars(engine).values() if hasattr(value, "cache_clear")]:
    cached.cache_clear()
gc.collect()
attempt("cleared", lambda: first)
importlib.reload(engine)
gc.collect()
attempt("reloaded", lambda: first)
attempt("compiled after a reload", lambda: compiled(3), 3)
"""

SECOND = """
attempt("shipped to a new process", shipped)
host = target.host
other = dataclasses.replace(host(), features=f"{host().features},-aes".lstrip(","))  # equal in all else
target.host = lambda: other
attempt("another processor", compiled)
attempt("shipped to another processor", shipped)
target.host = host
attempt("the same processor", compiled)
attempt("shipped to a process with the same kernel", shipped)
"""


def test_an_executable_runs_its_own_kernel_or_says_what_to_do(tmp_path):
    seen = {}
    for program in FIRST, SECOND:
        command = [sys.executable, "-c", f"{START}{program}print(json.dumps(seen))", tmp_path]
        seen |= json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    assert [seen["cleared"], seen["reloaded"], seen["compiled after a reload"]] == [True] * 3

    assert (seen["another processor"], seen["another processor hits"]) == (True, 0)
    assert (seen["the same processor"], seen["the same processor hits"]) == (True, 1)

    assert "use_jax_export" in seen["shipped to a new process"]
    assert "use_jax_export" in seen["shipped to another processor"]
    assert seen["shipped to a process with the same kernel"] is True
