"""A batch split over devices gives the same results and gradients, and is never gathered."""

import functools

import jax
import numpy as np
import oracles
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import BACKENDS, assert_close, drawn, normal, total

import jaxrnn

MODEL = jaxrnn.Stack((drawn(jaxrnn.Embedding.init, 7, 3), drawn(jaxrnn.GRU.init, 3, 5)))
DATA = {
    "xs": np.arange(32, dtype=np.int32).reshape(8, 4) % 7,
    "lengths": np.int32([4, 2, 0, 0, 1, 4, 3, 4]),  # one device has only empty rows
    "resets": np.arange(32).reshape(8, 4) % 5 == 0,
}


def mesh_of(kind, shape=(4,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def loss(model, data, backend):
    return total(jaxrnn.scan(model, **data, backend=backend))


@functools.cache
def on_one_device():
    return jax.device_get(jax.jit(jax.value_and_grad(loss), static_argnums=2)(MODEL, DATA, "reference"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_grad_of_shard_map_sums_weight_gradients_over_shards(backend):
    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("data")), out_specs=P())
    def summed(model, data):
        return jax.lax.psum(loss(model, data, backend), "data")

    assert_close(jax.jit(jax.value_and_grad(summed))(MODEL, DATA), on_one_device())


@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_inside_shard_map(check_vma):
    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    def gradient(model, data):
        gradients = jax.grad(loss)(model, data, "kernel")
        return gradients if check_vma else jax.lax.psum(gradients, "data")

    assert_close(jax.jit(gradient)(MODEL, DATA), on_one_device()[1])


def test_shard_map_over_some_of_the_mesh_axes():
    mesh = mesh_of(AxisType.Auto, (2, 2), ("data", "model"))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), axis_names={"data"})
    def summed(model, data):
        return jax.lax.psum(loss(model, data, "auto"), "data")

    assert_close(jax.jit(jax.value_and_grad(summed))(MODEL, DATA), on_one_device())


def test_shard_map_over_weights_with_shared_data():
    cells, xs = [drawn(jaxrnn.Elman.init, 3, 5, seed=seed) for seed in range(4)], normal(2, 4, 3)

    @jax.shard_map(mesh=mesh_of(AxisType.Auto), in_specs=(P("data"), P()), out_specs=P("data"))
    def run(cells, xs):
        return jaxrnn.scan(jax.tree.map(lambda weight: weight[0], cells), xs)[1][None]

    ys = jax.jit(run)(jax.tree.map(lambda *weights: np.stack(weights), *cells), xs)
    assert_close(ys, np.stack([oracles.scan(cell, xs)[1] for cell in cells]))


@pytest.mark.parametrize(
    ("kind", "backend"),
    [("Auto", "reference"), ("Auto", "auto"), ("Explicit", "reference"), ("Explicit", "scan"), ("Explicit", "kernel")],
)
def test_a_sharded_batch_under_jit_is_never_gathered(kind, backend):
    expected, mesh = on_one_device(), mesh_of(AxisType[kind])
    with jax.set_mesh(mesh):
        data = jax.device_put(DATA, NamedSharding(mesh, P("data")))
        compiled = jax.jit(jax.value_and_grad(loss), static_argnums=2).lower(MODEL, data, backend).compile()
        assert "all-gather" not in compiled.as_text()
        assert_close(compiled(MODEL, data), expected)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_results_stay_sharded_like_the_batch(kind):
    mesh = mesh_of(AxisType[kind])
    sharding = NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        results = jaxrnn.scan(MODEL, **jax.device_put(DATA, sharding))
    assert all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf in jax.tree.leaves(results))
    assert_close(results, oracles.scan(MODEL, **DATA))
