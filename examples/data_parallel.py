"""Trains one model on several devices, or in several processes. The only change to `fit` is `mesh`.

    python examples/data_parallel.py --cpu-devices 4

For two processes, start this with --rank 0 and with --rank 1. After a crash, start both again.

    python examples/data_parallel.py --coordinator 127.0.0.1:7700 --processes 2 --rank 0 --checkpoints run
"""

import argparse
from typing import Any

import common
import jax
import numpy as np
import optax

import jaxrnn
from jaxrnn import training


def loss(model: jaxrnn.Cell, batch: Any, key: jax.Array | None) -> training.Loss:
    (xs, sums), (lengths, _) = batch
    mask = jaxrnn.length_mask(lengths, xs.shape[1])
    return training.Loss(jaxrnn.l2_loss(jaxrnn.scan(model, xs, lengths=lengths)[1], sums, mask=mask), mask.sum())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu-devices", type=common.positive, help="splits this process's CPU into virtual devices")
    parser.add_argument("--coordinator", help="the address and port at which process 0 listens")
    parser.add_argument("--processes", type=common.positive, help="how many there are")
    parser.add_argument("--rank", type=int, help="which of them this is, from 0")
    parser.add_argument("--checkpoints", help="a directory that all processes can reach")
    parser.add_argument("--epochs", type=common.positive, default=5, help="passes over the data")
    args = parser.parse_args(argv)

    if args.cpu_devices:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:  # before any array is made
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.rank,
            coordinator_bind_address=args.coordinator,
            cluster_detection_method="deactivate",
        )
    mesh = jax.make_mesh((jax.device_count(),), ("data",))

    # Every process makes the same model and the same batches, and `fit` gives each device its rows.
    rng = np.random.default_rng(0)
    rows = [rng.normal(0, 0.3, (length, 1)).astype(np.float32) for length in rng.integers(1, 20, 1024)]
    batches = training.bucketed_batches([(xs, xs.cumsum(0)) for xs in rows], 64, buckets=1)
    model = jaxrnn.Stack((jaxrnn.GRU.init(jax.random.key(0), 1, 32), jaxrnn.Linear.init(jax.random.key(1), 32, 1)))
    fitted = jaxrnn.fit(
        model, loss, optax.adam(1e-2), batches, epochs=args.epochs, mesh=mesh, checkpoints=args.checkpoints
    )
    if jax.process_index() == 0:
        print(f"Learning a running sum on {mesh.size} devices in {jax.process_count()} processes:")
        for record in fitted.history:
            common.show(record, fitted.model)


if __name__ == "__main__":
    common.run(main)
