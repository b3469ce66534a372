"""Weights and inputs promote as in JAX, and a built-in state is at least float32."""

import catalog
import conformance
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import user_cells
from support import assert_close, drawn, normal, total

import jaxrnn

CELLS = [catalog.BY_NAME[name] for name in ("Elman", "LSTM", "GRU")]
each_cell = pytest.mark.parametrize("entry", CELLS, ids=catalog.name_of)


def cast(tree, dtype):
    return jax.tree.map(lambda leaf: leaf.astype(dtype), tree)


def types(tree):
    return {str(leaf.dtype) for leaf in jax.tree.leaves(tree)}


@each_cell
@pytest.mark.parametrize(
    ("weights", "inputs", "outputs"),
    [
        ("bfloat16", "bfloat16", "bfloat16"),
        ("float16", "float16", "float16"),
        ("bfloat16", "float32", "float32"),
        ("float32", "bfloat16", "float32"),
        ("bfloat16", "float16", "float32"),
        ("float32", "int32", "float32"),
    ],
)
def test_outputs_have_the_promoted_type(entry, weights, inputs, outputs):
    state, ys = jax.eval_shape(jaxrnn.scan, cast(entry.layer, weights), normal(2, 4, 3).astype(inputs))
    assert (types(state), types(ys)) == ({"float32"}, {outputs})


@pytest.mark.parametrize("backend", ["reference", "scan", "auto"])
def test_bfloat16_values_and_gradients(backend):
    layer, xs = cast((catalog.BY_NAME["GRU"].layer, normal(2, 4, 3)), jnp.bfloat16)
    lengths = np.int32([4, 2])

    def loss(layer, xs, backend):
        results = jaxrnn.scan(layer, xs, lengths=lengths, backend=backend)
        return total(cast(results, jnp.float32)), results

    run = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    gradients, (state, ys) = run(layer, xs, backend)
    expected_state, expected_ys = oracles.scan(layer, xs, lengths=lengths)
    assert_close(state, expected_state)
    assert_close(ys, expected_ys, tolerance=4e-3)
    assert types(gradients) == {"bfloat16"}
    assert_close(gradients, GRADIENT(*cast((layer, xs), np.float32), lengths), tolerance=3e-2)


GRADIENT = jax.jit(jax.grad(lambda layer, xs, lengths: total(jaxrnn.scan(layer, xs, lengths=lengths)), (0, 1)))


def test_a_half_precision_model_keeps_accumulating():
    one = np.ones((1, 1), jnp.bfloat16)
    xs = np.full((1000, 1), 0.01, jnp.bfloat16)
    state, _ = jaxrnn.scan(jaxrnn.Elman(one, one, activation=jax.nn.relu), xs)
    assert_close(state, [1000 * float(xs[0, 0])])  # a bfloat16 state stalls at 4


@pytest.mark.float64
@pytest.mark.parametrize("backend", ["reference", "scan", "auto"])
def test_float64_is_accurate_to_its_own_rounding(backend):
    entry = catalog.BY_NAME["LSTM"]
    layer, problem = cast(entry.layer, np.float64), conformance.draw_problem(entry)
    assert_close(jaxrnn.scan(layer, **problem, backend=backend), oracles.scan(layer, **problem), tolerance=1e-13)
    conformance.check(layer, problem, backend=backend)


@pytest.mark.float64
def test_float32_stays_float32_when_64_bits_are_enabled():
    model = jaxrnn.Stack((catalog.BY_NAME["tagger"].layer, jaxrnn.Dropout(0.5)))
    ids, lengths = np.ones((2, 4), np.int64), np.int64([4, 2])
    results = jax.eval_shape(lambda key: jaxrnn.scan(model, ids, lengths=lengths, key=key), jax.random.key(0))
    assert types(results) == {"float32"}
    layer, xs = catalog.BY_NAME["GRU"].layer, normal(2, 4, 3)
    assert_close(jaxrnn.scan(layer, xs, lengths=lengths, backend="kernel"), oracles.scan(layer, xs, lengths=lengths))


def test_numpy_float64_inputs_are_welcome_without_64_bits():
    layer, xs = drawn(jaxrnn.Elman.init, 3, 5), normal(2, 4, 3).astype(np.float64)
    results = jaxrnn.scan(layer, xs, lengths=np.int64([4, 2]))
    assert types(results) == {"float32"}
    assert_close(results, oracles.scan(layer, xs, lengths=np.int64([4, 2])))


@pytest.mark.standard_promotion
@pytest.mark.parametrize("start", [0, np.int32(0), np.zeros((), jnp.bfloat16)], ids=["python", "int32", "bfloat16"])
def test_a_state_widens_to_the_type_that_the_step_returns(start):
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x, h), (), lambda _: start, input_rank=0)
    results = jaxrnn.scan(cell, np.float32([0.5, 0.001, 2]), resets=np.array([False, False, True]))
    assert types(results) == {"float32"}
    assert_close(results, (2, [0, 0.5, 0]))


def test_integers_stay_exact():
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x,) * 2, (), lambda _: jnp.int32(2**30), input_rank=0)
    state, ys = jaxrnn.scan(cell, np.int32([1, 2, 3]), lengths=2)
    assert (state.tolist(), ys.tolist()) == (2**30 + 3, [2**30 + 1, 2**30 + 3, 0])


@pytest.mark.standard_promotion
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_a_complex_state(backend):
    xs = normal(3, 4).astype(np.complex64)
    problem = {"xs": xs, "lengths": np.int32([4, 2, 0])}
    conformance.check(user_cells.Decay(np.array(0.5 + 0.5j, np.complex64)), problem, backend=backend)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32])
def test_lengths_of_any_integer_type(dtype):
    state, _ = jaxrnn.scan(user_cells.Sum(), np.ones((2, 300), np.float32), lengths=np.array([100, 0], dtype))
    assert_close(state, [100, 0])
