"""Compiled models outside the process that made them: `jax.export` and the persistent compilation cache."""

import json
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import assert_close, drawn, normal

import jaxrnn

PLATFORMS = ("cpu", "cuda", "tpu")

SERVER = """
import sys
sys.modules["jaxrnn"] = sys.modules["flax"] = sys.modules["llvmlite"] = None  # so that importing them fails
import json, pathlib, jax, numpy as np
exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
calls = [[np.array(part, np.int32) for part in call] for call in json.load(sys.stdin)]
print(json.dumps([exported.call(*call).tolist() for call in calls]))
"""

CACHED = """
import json, sys, jax, numpy as np, jaxrnn
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.rsplit("/")[-1]))
layer, xs = jaxrnn.load(sys.argv[2])
if int(sys.argv[3]):  # whatever a process compiled before must not change the key
    jax.jit(jaxrnn.scan).lower(jaxrnn.Elman(xs[0].T[:, :2], xs[0, :2, :2]), xs)
gradient = jax.jit(jax.grad(lambda layer, xs: jaxrnn.scan(layer, xs)[1].sum()))(layer, xs)
print(json.dumps([events.count("cache_hits"), events.count("cache_misses"), gradient.state_weight.tolist()]))
"""


def run(program, *arguments, given=None):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return json.loads(
        subprocess.run(command, input=json.dumps(given), stdout=subprocess.PIPE, text=True, check=True).stdout
    )


def shapes(*specifications, dtype=np.int32):
    scope = jax.export.SymbolicScope()
    return [jax.ShapeDtypeStruct(jax.export.symbolic_shape(text, scope=scope), dtype) for text in specifications]


def test_an_export_takes_any_batch_and_time_in_a_process_without_jaxrnn(tmp_path):
    pytest.importorskip("flatbuffers")
    both = jaxrnn.Bidirectional(drawn(jaxrnn.LSTM.init, 3, 5), drawn(jaxrnn.GRU.init, 3, 5))
    model = jaxrnn.Stack(
        (drawn(jaxrnn.Embedding.init, 7, 3), both, jaxrnn.Dropout(0.5), drawn(jaxrnn.Linear.init, 10, 2))
    )

    def tag(tokens, lengths, backend="auto"):
        return jaxrnn.scan(model, tokens, lengths=lengths, backend=backend)[1]

    exported = jax.export.export(jax.jit(tag), platforms=PLATFORMS)(*shapes("batch, time", "batch"))
    (tmp_path / "tagger").write_bytes(exported.serialize())
    calls = [([[3, 1]], [2]), ([[1, 2, 3, 4, 5], [6, 0, 99, 99, 99], [0] * 5], [5, 2, 0])]
    for outputs, call in zip(run(SERVER, tmp_path / "tagger", given=calls), calls, strict=True):
        assert_close(np.array(outputs), tag(*map(np.int32, call), backend="reference"))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_an_export_for_one_platform_calls_no_code_of_ours(platform):
    layer = drawn(jaxrnn.LSTM.init, 3, 5)
    gradient = jax.jit(jax.grad(lambda xs: jaxrnn.encode(layer, xs).sum()))
    for specification in "batch, time, 3", "2, 4, 3":
        module = jax.export.export(gradient, platforms=[platform])(
            *shapes(specification, dtype=np.float32)
        ).mlir_module()
        assert "stablehlo.while" in module
        assert "custom_call @jaxrnn" not in module


def test_an_export_takes_masks_resets_and_a_state():
    layer = drawn(jaxrnn.GRU.init, 3, 5)

    def chunk(xs, flags, state, backend="auto"):
        return jaxrnn.scan(layer, xs, state=state, mask=flags > -1, resets=flags > 0, reverse=True, backend=backend)

    exported = jax.export.export(jax.jit(chunk))(*shapes("b, t, 3", "b, t", "b, 5", dtype=np.float32))
    arguments = normal(2, 6, 3), normal(2, 6), normal(2, 5)
    assert_close(exported.call(*arguments), chunk(*arguments, backend="reference"))


def test_an_exported_step_streams():
    layer, xs = drawn(jaxrnn.LSTM.init, 3, 5), normal(2, 4, 3)

    def stream(x, h, c):
        state, y = jaxrnn.step(layer, x, state=jaxrnn.LSTMState(h, c))
        return y, *state

    exported = jax.export.export(jax.jit(stream))(*shapes("b, 3", "b, 5", "b, 5", dtype=np.float32))
    state = [np.zeros((2, 5), np.float32)] * 2
    for x in xs.swapaxes(0, 1):
        _, *state = exported.call(x, *state)
    assert_close(jaxrnn.LSTMState(*state), jaxrnn.scan(layer, xs, backend="reference")[0])


def test_a_second_process_compiles_nothing_with_the_persistent_cache(tmp_path):
    jaxrnn.save(tmp_path / "case", (drawn(jaxrnn.LSTM.init, 3, 5), normal(2, 4, 3)))
    hits, misses, first = run(CACHED, tmp_path / "cache", tmp_path / "case", 0)
    assert hits == 0 < misses
    assert run(CACHED, tmp_path / "cache", tmp_path / "case", 1) == [misses, 0, first]
