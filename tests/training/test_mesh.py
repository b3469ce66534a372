"""Data-parallel training. Run as a script, this file is one of the processes that the last test starts."""

import os
import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import jaxrnn
from jaxrnn import training

# 37 steps in 4 rows: in the last window, one shard has a real step and the others have none.
WINDOWS = training.stream_windows(np.sin(np.arange(38, dtype=np.float32))[:, None], 4, 3)


def loss(model, batch, key, state):
    inputs, targets, lengths = batch
    state, ys = jaxrnn.scan(model, inputs, lengths=lengths, state=state, backend="kernel")
    mask = jaxrnn.length_mask(lengths, 3)
    mean = jaxrnn.l2_loss(ys[..., :1], targets, mask=mask, reduction="sum") / mask.sum(dtype=float)
    return training.Loss(mean, mask.sum(), state)


def train(**options):
    weights = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)
    optimizer = optax.sgd(0.1, momentum=0.9)
    fitted = jaxrnn.fit(jaxrnn.Elman(weights[:1], weights[1:]), loss, optimizer, WINDOWS, epochs=2, every=3, **options)
    return np.r_[fitted.model.state_weight.ravel(), [record["loss"] for record in fitted.history]]


@pytest.fixture(scope="module")
def on_one_device():
    return train()


@pytest.mark.parametrize(("shape", "kind"), [((4,), AxisType.Explicit), ((2, 2), AxisType.Auto)])
def test_four_devices_give_the_model_of_one_on_the_kernel(shape, kind, on_one_device):
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (kind,) * len(shape))
    np.testing.assert_allclose(train(mesh=mesh), on_one_device, atol=1e-5)


def test_a_batch_that_does_not_divide_loses_no_row():
    def mean(w, batch, key):
        return training.Loss(jnp.square(w - batch).mean(), len(batch))

    batches, mesh = [np.arange(8.0), np.arange(3.0)], jax.make_mesh((4,), ("data",))
    alone, shared = (
        jaxrnn.fit(jnp.zeros(()), mean, optax.sgd(0.25), batches, validation=batches, mesh=mesh)
        for mesh in (None, mesh)
    )
    assert shared.model == alone.model
    assert shared.history[0] == pytest.approx(alone.history[0])


def test_each_shard_draws_its_own_numbers_and_no_batch_is_gathered():
    def draw(w, batch, key):
        return training.Loss((w * batch).sum(), 1, jax.random.uniform(key, (1,)))

    step = training.make_step(lambda w, b, key, state: draw(w, b, key), optax.sgd(1), mesh=jax.make_mesh((4,), ("d",)))
    state = step(training.TrainState.create(jnp.zeros(()), optax.sgd(1)), np.ones(4))[0].state
    assert len(set(state.tolist())) == 4
    assert [shard.data.shape for shard in state.addressable_shards] == [(1,)] * 4


@pytest.mark.parametrize(
    ("batch", "message"), [(np.ones(4), r"Loss\(mean, count\)"), ((np.ones(4), np.ones(8)), "same batch axis")]
)
def test_bad_input_is_named(batch, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxrnn.fit(jnp.zeros(()), lambda w, *_: w, optax.sgd(1), [batch], mesh=jax.make_mesh((4,), ("data",)))


def test_two_processes_resume_after_one_is_killed(tmp_path, on_one_device):
    def run(fatal_step):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        commands = [[sys.executable, __file__, address, str(rank), str(tmp_path), str(fatal_step)] for rank in (0, 1)]
        first, second = (subprocess.Popen(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}) for command in commands)
        try:
            return second.wait(900) or first.wait(900)
        finally:
            for process in first, second:
                process.kill()
                process.wait()

    assert run(fatal_step=3) == -signal.SIGKILL
    assert run(fatal_step=3) == 0  # so it did not start again from step 0
    for rank in 0, 1:
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), on_one_device, atol=1e-5)


if __name__ == "__main__":
    address, rank, folder, fatal_step = sys.argv[1:]
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, cluster_detection_method="deactivate"
    )

    def die(record, model):
        if rank == "1" and record["step"] == int(fatal_step):
            os.kill(os.getpid(), signal.SIGKILL)

    result = train(mesh=jax.make_mesh((2,), ("data",)), checkpoints=f"{folder}/checkpoints", callback=die)
    np.save(f"{folder}/{rank}.npy", result)
