"""Every layer of the catalogue, on every back end, against a NumPy loop and its finite differences."""

import catalog
import conformance
import jax
import numpy as np
import oracles
import pytest
from support import BACKENDS, assert_close, total

import jaxrnn


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=catalog.name_of)


def fastest(entry):
    return "kernel" if entry.kernel else "auto"


def test_every_exported_layer_is_in_the_catalogue():
    covered = {type(part) for entry in catalog.BUILT_IN for part in oracles.parts(entry.layer)}
    assert not catalog.exported_layers() - covered, "add these to tests/catalog.py"


@pytest.mark.parametrize("backend", BACKENDS)
@each(catalog.ENTRIES)
def test_with_state_lengths_mask_and_resets(entry, backend):
    backend = fastest(entry) if backend == "kernel" else backend
    conformance.check(entry.layer, conformance.draw_problem(entry), backend=backend)


@pytest.mark.parametrize("reverse", [False, True])
@each([entry for entry in catalog.ENTRIES if entry.linear])
def test_linear_recurrences_in_parallel(entry, reverse):
    conformance.check(entry.layer, conformance.draw_problem(entry), backend="parallel", reverse=reverse)


@each(catalog.ENTRIES)
def test_reversed_and_time_major_without_padding(entry):
    conformance.check(entry.layer, conformance.draw_problem(entry, ()), backend="auto", reverse=True, time_major=True)


@each([entry for entry in catalog.ENTRIES if entry.kernel])
def test_takes_the_kernel_forward_and_backward(entry):
    report = jaxrnn.explain(entry.layer, **conformance.draw_problem(entry), key=jax.random.key(0))
    choices = {(line.backend, line.gradient_backend) for line in report.entries} - {("xla", "xla")}
    has_state = jax.tree.leaves(entry.layer.initial_state())
    assert choices == ({("kernel", "kernel")} if has_state else set()), report


@each([entry for entry in catalog.ENTRIES if entry.random])
def test_back_ends_make_the_same_random_draws(entry):
    problem = conformance.draw_problem(entry, ("lengths",))

    def run(backend):
        def loss(layer, xs, key):
            results = jaxrnn.scan(layer, **(problem | {"xs": xs}), key=key, backend=backend)
            return total(results), results

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(entry.layer, problem["xs"], jax.random.key(0))

    expected = run("reference")
    for backend in "scan", fastest(entry):
        assert_close(run(backend), expected)
    without_key = oracles.scan(entry.layer, **problem)
    assert not np.allclose(jax.tree.leaves(expected[1][1])[0], jax.tree.leaves(without_key[1])[0], atol=1e-3)


@each([entry for entry in catalog.BUILT_IN if not oracles.has_two_directions(entry.layer)])
def test_step_in_a_loop_equals_the_whole_run(entry):
    problem = conformance.draw_problem(entry, ("state", "mask", "resets"))
    state, ys = problem["state"], []
    for t in range(conformance.STEPS):
        x, mask, resets = jax.tree.map(lambda a, t=t: a[:, t], (problem["xs"], problem["mask"], problem["resets"]))
        state, y = jaxrnn.step(entry.layer, x, state=state, mask=mask, resets=resets, context=problem["context"])
        ys.append(y)
    assert_close((state, jax.tree.map(lambda *y: np.stack(y, 1), *ys)), oracles.scan(entry.layer, **problem))
