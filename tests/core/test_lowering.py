"""What the lowered program holds, on this platform and on accelerators that are not here."""

import catalog
import conformance
import jax
import numpy as np
import pytest
from jax.experimental import compute_on
from support import total

import jaxrnn

ROWS, STEPS = 11, 13  # sizes that no weight has
LSTM = catalog.BY_NAME["LSTM"]


def lowered(entry, platform, *, steps=STEPS, backend="auto", gradient=True):
    def loss(layer, xs, lengths):
        return total(jaxrnn.scan(layer, xs, lengths=lengths, backend=backend))

    function = jax.value_and_grad(loss, (0, 1), allow_int=True) if gradient else loss
    xs = entry.inputs(np.random.default_rng(0), ROWS, steps)
    return jax.jit(function).trace(entry.layer, xs, np.zeros(ROWS, np.int32)).lower(lowering_platforms=(platform,))


def operations(program, name, *, in_loops=False):
    """The operations of a kind, following calls. They are valid only while `program` is alive."""
    functions = {
        f.attributes["sym_name"].value: f for f in program.compiler_ir().body if f.operation.name == "func.func"
    }

    def inside(parent, looping):
        for child in (child for region in parent.regions for block in region.blocks for child in block.operations):
            kind = child.operation.name
            if kind == f"stablehlo.{name}" and (looping or not in_loops):
                yield child
            body = functions[child.attributes["callee"].value] if kind == "func.call" else child
            yield from inside(body, looping or kind == "stablehlo.while")

    return list(inside(functions["main"], False))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("entry", catalog.BUILT_IN, ids=catalog.name_of)
def test_a_gradient_lowers_with_two_loops_a_layer_and_only_recurrent_matmuls_in_them(entry, platform):
    report = jaxrnn.explain(entry.layer, **conformance.draw_problem(entry, ()), backend="scan")
    program = lowered(entry, platform)
    assert not operations(program, "custom_call")
    assert len(operations(program, "while")) == 2 * sum(line.backend != "xla" for line in report.entries)
    for matmul in operations(program, "dot_general", in_loops=True):
        assert ROWS in matmul.result.type.shape, "a weight's gradient belongs after the loop"
        assert all(catalog.INPUT not in factor.type.shape for factor in matmul.operands), "inputs belong before it"


@pytest.mark.parametrize(("name", "matmuls"), [("Elman", 1), ("LSTM", 1), ("GRU", 1), ("GRU-reset-before", 2)])
@pytest.mark.parametrize(("gradient", "loops"), [(False, 1), (True, 2)])
def test_no_matmul_in_a_loop_is_done_twice(name, matmuls, gradient, loops):
    program = lowered(catalog.BY_NAME[name], "tpu", gradient=gradient)
    assert len(operations(program, "while")) == loops
    assert len(operations(program, "dot_general", in_loops=True)) == loops * matmuls


def test_auto_uses_the_kernel_both_ways_on_a_cpu():
    program = lowered(LSTM, "cpu")
    assert not operations(program, "while")
    assert len(operations(program, "custom_call")) >= 2


def test_asking_for_the_kernel_on_another_platform_is_an_error():
    with pytest.raises(ValueError, match="CPU"):
        lowered(LSTM, "tpu", backend="kernel")


@pytest.mark.parametrize(("platform", "backend"), [("cpu", "reference"), ("cpu", "auto"), ("tpu", "auto")])
def test_program_size_does_not_grow_with_the_length(platform, backend):
    short, long = (lowered(LSTM, platform, steps=steps, backend=backend).as_text() for steps in (500, 50_500))
    assert short.count("\n") == long.count("\n")
    assert len(long) < 1.1 * len(short)


@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_the_matmul_precision_setting_reaches_every_matmul(backend):
    def precisions():
        lines = lowered(LSTM, "tpu", backend=backend).as_text().splitlines()
        return {"HIGHEST" in line for line in lines if "dot_general" in line}

    assert precisions() == {False}
    with jax.default_matmul_precision("highest"):
        assert precisions() == {True}


@pytest.mark.parametrize("backend", ["scan", "auto"])
def test_unused_outputs_take_no_memory(backend):
    xs = np.zeros((ROWS, 1000, 3), np.float32)
    wide = jaxrnn.as_cell(lambda _, h, x: (0.5 * h + x[0],) * 2, (), lambda _: np.zeros(256, np.float32))
    compiled = jax.jit(lambda xs: jaxrnn.scan(wide, xs, backend=backend)[0]).lower(xs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS * 1000 * 256  # a quarter of the outputs


def test_work_offloaded_from_an_accelerator_does_not_call_the_cpu_kernel():
    def text(function, platform):
        traced = jax.jit(function).trace(LSTM.layer, LSTM.inputs(np.random.default_rng(0), 2, 4))
        return traced.lower(lowering_platforms=(platform,)).as_text()

    assert "@jaxrnn_" in text(jaxrnn.scan, "cpu")
    offload = getattr(compute_on, "compute_on2", compute_on.compute_on)  # which newer versions of JAX rename
    on_host = offload(jaxrnn.scan, compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    assert "@jaxrnn_" not in text(on_host, "cuda")
