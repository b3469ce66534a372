"""The portable path, compiled for an H100. With JAXRNN_SOAK=1 and -s, this prints the table of docs/accelerators.md."""

import functools
import os
import re

import h100
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import drawn

import jaxrnn
from jaxrnn.backends import unrolled

pytestmark = h100.needs_plugin

SOAK = bool(os.environ.get("JAXRNN_SOAK"))
ROWS, STEPS, WIDTH = 32, 512, 256
XS = jax.ShapeDtypeStruct((ROWS, STEPS, WIDTH), np.float32)


def minimal_gated_unit(weights, h, x):
    forget = jax.nn.sigmoid(x @ weights[0] + h @ weights[1])
    return (h + forget * (jnp.tanh(x @ weights[2] + (forget * h) @ weights[3]) - h),) * 2


def make(name):
    if name == "user's":
        return jaxrnn.as_cell(minimal_gated_unit, (np.eye(WIDTH, dtype="f4"),) * 4, lambda _: jnp.zeros(WIDTH))
    return drawn(getattr(jaxrnn, name).init, WIDTH, WIDTH)


def plain_scan(cell, xs, mask):
    def step(state, item):
        new, y = jax.vmap(cell)(state, item[0])
        if mask is None:
            return new, y
        return jax.tree.map(functools.partial(jnp.where, item[1][:, None]), (new, y), (state, jnp.zeros_like(y)))

    return jax.lax.scan(step, jaxrnn.initial_state(cell, ROWS), jax.tree.map(lambda a: a.swapaxes(0, 1), (xs, mask)))


def gradient(scan):
    return jax.grad(lambda cell, xs, mask: jnp.square(scan(cell, xs, mask=mask)[1]).sum(), (0, 1))


def launches_a_step(scan, cell, mask):
    """For each loop: its kernels and copies, times its turns, over the steps."""
    options = {"xla_backend_optimization_level": 0}  # the kernels are the same, and only their code is worse
    text = h100.compiled(gradient(scan), cell, XS, mask, compiler_options=options).as_text()
    counts = []
    for body, turns in re.findall(r' while\(.*body=(%[\w.-]+).*"known_trip_count":\{"n":"(\d+)"', text):
        lines = re.search(rf"^{re.escape(body)} .*?^}}", text, re.MULTILINE | re.DOTALL)[0]
        kinds = re.findall(r"^ +(?:ROOT )?%\S+ = .*? ([a-z-]+)\(", lines, re.MULTILINE)
        free = "parameter", "tuple", "get-tuple-element", "constant", "bitcast", "-done"
        counts.append(sum(not kind.endswith(free) for kind in kinds) * int(turns) / STEPS)
    return counts


@pytest.mark.parametrize("masked", [False, True] if SOAK else [True])
@pytest.mark.parametrize(("name", "matmuls"), [("GRU", 1), ("LSTM", 1), ("user's", 2)] if SOAK else [("GRU", 1)])
def test_a_step_launches_little_more_than_its_matmuls_and_what_lies_between(name, matmuls, masked, monkeypatch):
    arguments = make(name), jax.ShapeDtypeStruct((ROWS, STEPS), bool) if masked else None
    forward, backward = ours = launches_a_step(jaxrnn.scan, *arguments)
    assert 2 * matmuls <= forward <= 2 * matmuls + 1.5
    assert 2 * matmuls <= backward <= 3 * matmuls + 1
    if SOAK:
        monkeypatch.setattr(unrolled, "MOST_STEPS", 1)
        jax.clear_caches()
        rolled, plain = (launches_a_step(scan, *arguments) for scan in (jaxrnn.scan, plain_scan))
        print(f"\n{name}, masked={masked}: lax.scan {plain}, not unrolled {rolled}, auto {ours}")
        assert sum(ours) < min(sum(rolled), sum(plain))


@pytest.mark.parametrize(("name", "steps"), [("GRU", 19), ("MinGRU", 64)])
def test_the_graph_options_put_every_loop_in_one_command_buffer(name, steps, tmp_path, monkeypatch):
    # XLA records loops only for a driver that is new enough.
    monkeypatch.setattr(h100, "DEVICE", h100.DEVICE | dict.fromkeys(["driver_version", "runtime_version"], '"13.0.0"'))
    monkeypatch.setattr(h100, "device", h100.device.__wrapped__)
    xs = jax.ShapeDtypeStruct((ROWS, steps, WIDTH), np.float32)
    options = jaxrnn.cuda_graph_options() | {"xla_dump_to": str(tmp_path), "xla_backend_optimization_level": 0}
    h100.compiled(gradient(jaxrnn.scan), make(name), xs, None, compiler_options=options)
    (dump,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    assert "kWhile" in dump.read_text()
    assert re.findall(r"^\d+: (\w+)", dump.read_text(), re.MULTILINE) == ["kCommandBuffer"]
