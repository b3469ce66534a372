"""The GPU kernel through Mosaic and ptxas, which the interpreter never reaches. It needs no device."""

import re

import h100
import hopper
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_cells import SOAK

import jaxrnn

pytestmark = [h100.needs_plugin, hopper.needs_new_jax]
BFLOAT16 = "BF16_BF16_F32"
BATCH, STEPS = 64, 512


def cell_of(name, width):
    return jax.eval_shape(lambda: getattr(jaxrnn, name).init(jax.random.key(0), 32, width))


def compiled(cell, backend="kernel", transform=lambda gradient: gradient):
    def loss(cell, xs, lengths, resets):
        return (jaxrnn.scan(cell, xs, lengths=lengths, resets=resets, backend=backend)[1] ** 2).sum()

    data = np.zeros((BATCH, STEPS, 32), np.float32), np.zeros(BATCH, np.int32), np.zeros((BATCH, STEPS), bool)
    return h100.compiled(transform(jax.grad(loss)), cell, *data).as_text()


def kernels(text):
    return len(re.findall(r'custom_call_target="mosaic_gpu', text))


QUICK = [("LSTM", 128, BFLOAT16), ("LSTM", 512, "default"), ("LayerNormLSTM", 100, "highest")]
GRID = [
    (name, 2**n, precision) for name in ("LSTM", "GRU") for n in range(6, 10) for precision in (BFLOAT16, "default")
]
GRID += [
    ("Elman", 256, BFLOAT16),
    ("SLSTM", 256, "default"),
    ("PeepholeLSTM", 300, BFLOAT16),
    ("LSTM", 64, "highest"),
    ("LSTM", 384, "highest"),
]


@pytest.mark.parametrize(("name", "width", "precision"), list(dict.fromkeys(QUICK + GRID * SOAK)))
def test_each_loop_is_one_launch_on_tensor_cores_with_no_spills(name, width, precision, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    with jax.default_matmul_precision(precision):
        text = compiled(cell_of(name, width))
    assert (kernels(text), " while(" in text) == (2, False)
    reports, codes = ([path.read_text() for path in tmp_path.glob(pattern)] for pattern in ("*.ptxas", "*.ptx"))
    assert [set(re.findall(r"(\d+) bytes spill", report)) for report in reports] == [{"0"}] * 2
    assert not any("Performance Loss" in report for report in reports)
    operands = ".bf16.bf16" if precision == BFLOAT16 else ".tf32.tf32"
    assert [bool(re.search(rf"wgmma\.mma_async\S*\.f32{operands}", code)) for code in codes] == [True] * 2


def test_auto_does_not_take_a_kernel_that_no_device_has_run():
    assert kernels(compiled(cell_of("Elman", 64), "auto")) == 0


def test_every_elementwise_function_compiles():
    cell, state = hopper.every_function()
    text = h100.compiled(lambda state: jaxrnn.scan(cell, jnp.zeros((2, 3)), state=state, backend="kernel"), state)
    assert kernels(text.as_text()) == 1


@pytest.mark.float64
def test_a_cluster_under_vmap_with_64_bit_types_enabled():
    cell = jax.tree.map(lambda w: jax.ShapeDtypeStruct((2, 3, *w.shape), np.float32), cell_of("Elman", 400))
    axes = 0, None, None, None
    assert kernels(compiled(cell, transform=lambda f: jax.vmap(jax.vmap(f, axes), axes))) == 2


def test_under_shard_map_with_an_axis_named_like_one_of_the_kernels():
    mesh, rows = jax.sharding.Mesh([h100.device()], ("group",)), jax.P("group")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), rows), out_specs=jax.P())
    @jax.grad
    def gradient(cell, xs):
        return (jaxrnn.scan(cell, xs, backend="kernel")[1] ** 2).sum()

    assert (
        kernels(h100.compiled(gradient, cell_of("Elman", 64), np.zeros((8, 4, 32), "f"), axis="group").as_text()) == 2
    )


def test_a_matmul_of_a_vector_with_a_constant_segment():
    def outputs(weight, xs):
        def step(weight, h, x):
            return (jnp.tanh(jax.lax.pad(h, np.float32(0), [(0, 64, 0)]) @ weight + x),) * 2

        return jaxrnn.scan(jaxrnn.as_cell(step, weight, lambda _: np.zeros(64, "f")), xs, backend="kernel")

    assert kernels(h100.compiled(outputs, np.zeros((128, 64), "f"), np.zeros((8, 4, 64), "f")).as_text()) == 1


@pytest.mark.parametrize(
    ("width", "precision", "cause"),
    [
        (513, BFLOAT16, "takes widths up to 512 around a matmul, and this step has 513"),
        (512, "highest", "has too little shared memory"),
        (64, "BF16_BF16_F32_X6", "has no matmul of precision BF16_BF16_F32_X6"),
    ],
)
def test_a_refusal_names_its_cause(width, precision, cause):
    with jax.default_matmul_precision(precision), pytest.raises(ValueError, match=f"the GPU kernel {cause}"):
        compiled(cell_of("LSTM", width))
