"""The kernel as a guest in someone else's process: their arrays, their control flow, their cores and their exit."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn.backends.cpu import translate

CELL, XS, LENGTHS = drawn(jaxrnn.Elman.init, 3, 5), normal(3, 4, 3), np.int32([4, 0, 2])
STATE = normal(3, 5)


def run(cell, xs, state):
    return jaxrnn.scan(cell, xs, state=state, lengths=LENGTHS, backend="kernel")


def expected(state=STATE):
    return oracles.scan(CELL, XS, state=state, lengths=LENGTHS)


def test_arguments_and_saved_values_are_never_modified():
    arguments = jax.tree.map(jnp.array, (CELL, XS, STATE))
    results, pull_back = jax.vjp(run, *arguments)
    first, second = (jax.tree.map(np.array, pull_back(results)) for _ in range(2))
    assert_close(second, first, tolerance=0)
    assert_close(arguments, (CELL, XS, STATE), tolerance=0)
    assert_close(results, expected())


def test_a_donated_state_is_taken_and_gives_the_right_results():
    state = jnp.array(STATE)
    assert_close(jax.jit(run, donate_argnums=2)(CELL, XS, state), expected())
    assert state.is_deleted()


def test_traced_ids_and_lengths_far_out_of_range_spoil_only_their_rows():
    model = jaxrnn.Stack((drawn(jaxrnn.Embedding.init, 7, 3), CELL))
    largest, smallest = np.iinfo(np.int32).max, np.iinfo(np.int32).min
    ids = np.int32([[largest, 1], [smallest, 1], [1, 2], [1, 2], [3, largest]])
    lengths = np.int32([2, 2, largest, smallest, 1])
    (_, state), _ = jax.jit(lambda *a: jaxrnn.scan(model, a[0], lengths=a[1], backend="kernel"))(ids, lengths)
    assert np.isnan(np.asarray(state)[:4]).all()
    assert_close(np.asarray(state)[4:], oracles.scan(model, ids[4:, :1])[0][1])


def test_a_cell_with_too_many_operations_goes_to_lax_scan(monkeypatch):
    monkeypatch.setattr(translate, "MOST_EQUATIONS", 10)  # a cell over the real limit takes XLA seconds

    def step(_, h, x):
        for _ in range(11):
            h = h + x
        return h, h

    cell, xs = jaxrnn.as_cell(step, (), lambda _: 0.0, input_rank=0), np.float32([1, 2])
    (entry,) = jaxrnn.explain(cell, xs).entries
    assert (entry.backend, entry.gradient_backend) == ("scan", "scan")
    assert_close(jaxrnn.scan(cell, xs)[1], [11, 33])
    with pytest.raises(ValueError, match="takes up to 10 operations a step, and this one has 11"):
        jaxrnn.scan(cell, xs, backend="kernel")


def test_a_kernel_in_a_branch_in_a_while_loop():
    def body(carried):
        count, state = carried
        return count + 1, jax.lax.cond(count == 1, jnp.negative, lambda state: run(CELL, XS, state)[0], state)

    _, state = jax.jit(lambda state: jax.lax.while_loop(lambda carried: carried[0] < 3, body, (0, state)))(STATE)
    assert_close(state, expected(-expected()[0])[0])


# It clears JAX's caches, which would slow every later test of this process.
HOST = """
import os
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax, jaxrnn, numpy as np
from jaxrnn.backends.cpu import target

target.cores = lambda: 8  # as when a container's quota is below the cores that it sees
rng = np.random.default_rng(0)
u, w = rng.standard_normal((2, 256, 256), np.float32) / 32
xs = rng.standard_normal((16, 50, 256), np.float32)
h = np.zeros((16, 256))
for x in xs.swapaxes(0, 1):
    h = np.tanh(x @ u + h @ w)

def run(xs):
    return jaxrnn.scan(jaxrnn.Elman(u, w), xs, backend="kernel")[0]

compiled = jax.jit(run).lower(xs).compile()
jax.clear_caches()
print(np.allclose(compiled(xs), h, atol=1e-4), np.allclose(run(xs), h, atol=1e-4))
in_flight = [compiled(xs) for _ in range(20)]
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux pins a process to a core")
def test_one_core_for_many_workers_then_cleared_caches_then_exit_with_work_in_flight():
    done = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "True"]), done.stderr
