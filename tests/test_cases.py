"""Faults and wishes that users of other RNN libraries have reported, each with an answer worked out by hand.

Each test names its thread.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import user_cells
from support import BACKENDS, assert_close, drawn, normal
from user_cells import Sum

import jaxrnn

DECAY = user_cells.Decay(np.float32(0.5))


@pytest.fixture(params=BACKENDS)
def scan(request):
    return functools.partial(jaxrnn.scan, backend=request.param)


def zeros(*shape):
    return np.zeros(shape, np.float32)


def test_the_backward_direction_starts_at_the_length(scan):
    """google/flax#2170"""
    results = scan(jaxrnn.Bidirectional(Sum(), Sum()), np.float32([1, 2, 3, 9]), lengths=3)
    assert_close(results, ((6, 6), [[1, 6], [3, 5], [6, 3], [0, 0]]))


def test_a_mask_skips_steps_in_the_middle(scan):
    """google/flax#3507"""
    results = jax.jit(jax.value_and_grad(lambda xs: scan(Sum(), xs, mask=[1, 0, 1, 1]), has_aux=True))
    assert_close(results(np.float32([1, 50, 2, 3])), ((6, [1, 0, 3, 6]), [1, 0, 1, 1]))


def test_the_initial_state_needs_no_key(scan):
    """google/flax#4713"""
    cell, xs = drawn(jaxrnn.LSTM.init, 5, 4), normal(2, 3, 5)
    assert_close(jax.jit(scan)(cell, xs), scan(cell, xs, state=jaxrnn.LSTMState(zeros(2, 4), zeros(2, 4))))


def test_a_wrong_nested_state_is_described():
    """google/flax#4513"""
    cell = drawn(jaxrnn.LSTM.init, 3, 4)
    expected, received = r"\(LSTMState\(h=.*\(2, 4\).*\), LSTMState\(.*\)\)", r"\(shape \(2, 4\), shape \(2, 4\)\)"
    with pytest.raises(ValueError, match=f"state must be {expected}.*but is {received}"):
        jaxrnn.scan(jaxrnn.Bidirectional(cell, cell), normal(2, 5, 3), state=(zeros(2, 4), zeros(2, 4)))


@pytest.mark.parametrize(("second", "expected"), [(Sum(), [1, 4, 10]), (jaxrnn.Residual(Sum()), [2, 7, 16])])
def test_a_stack_with_a_skip_is_a_cell(scan, second, expected):
    """google/flax#3595"""
    stack, xs = jaxrnn.Stack((Sum(), second)), np.float32([1, 2, 3])
    assert_close(scan(stack, xs), ((6, 10), expected))
    assert_close(stack((1.0, 1.0), 2.0)[1], expected[1])


def test_a_state_mask_lasts_for_a_row_and_an_input_mask_for_a_step(scan):
    """google/flax#2194"""

    def step(_, state, x, *, key, sequence_key):
        dropout = jaxrnn.Dropout(0.5)
        return state, (dropout((), state, key=sequence_key)[1], dropout((), x, key=key)[1])

    cell, xs = jaxrnn.as_cell(step, (), lambda _: jnp.ones(64)), np.ones((2, 6, 64), np.float32)
    of_state, of_input = jax.device_get(scan(cell, xs, key=jax.random.key(0))[1])
    assert set(of_state.ravel()) == set(of_input.ravel()) == {0, 2}
    assert (of_state == of_state[:, :1]).all()
    assert (of_state[0] != of_state[1]).any()
    assert len(np.unique(of_input.reshape(12, 64), axis=0)) == 12
    assert_close(scan(cell, xs)[1], (xs, xs))


def test_the_gru_has_a_bias_inside_the_reset_product(scan):
    """google/flax#5594"""
    cell = jaxrnn.GRU(zeros(1, 3), zeros(1, 3), zeros(3), np.float32([2]))
    assert_close(scan(cell, zeros(1, 1))[0], [0.380797])


def test_the_default_state_works_inside_shard_map(scan):
    """google/flax#4217"""
    mesh, rows = jax.sharding.Mesh(jax.devices()[:2], "data"), jax.sharding.PartitionSpec("data")
    cell = jaxrnn.as_cell(lambda _, h, x: (h + x,) * 2, (), lambda _: jnp.zeros(1))
    run = jax.jit(jax.shard_map(lambda xs: scan(cell, xs)[1], mesh=mesh, in_specs=rows, out_specs=rows))
    assert_close(run(np.ones((4, 3, 1), np.float32)), [[[1], [2], [3]]] * 4)


def test_an_empty_sequence_keeps_its_state(scan):
    """pytorch/pytorch#11514"""

    def loss(xs, state):
        results = scan(Sum(), xs, lengths=np.int32([2, 0]), state=state)
        return results[0].sum(), results

    gradients, results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(np.float32([[1, 2], [8, 8]]), np.float32([0, 5]))
    assert_close(results, ([3, 5], [[1, 3], [0, 0]]))
    assert_close(gradients, ([[1, 1], [0, 0]], [1, 1]))


@pytest.mark.parametrize("backend", ["reference", "scan", "auto"])
def test_a_second_derivative(backend):
    """pytorch/pytorch#5261"""
    cell = jaxrnn.Elman(np.float32([[1]]), np.float32([[1]]))
    curvature = jax.grad(jax.grad(lambda x: jaxrnn.scan(cell, x.reshape(1, 1), backend=backend)[1].sum()))
    assert_close(jax.jit(curvature)(0.5), -0.726862)


def test_vmap_over_a_gru(scan):
    """pytorch/pytorch#134606"""
    cell, xs = drawn(jaxrnn.GRU.init, 2, 4), normal(3, 5, 2)
    assert_close(jax.vmap(lambda row: scan(cell, row)[1])(xs), np.stack([scan(cell, row)[1] for row in xs]))


def test_layer_normalisation_inside_an_lstm(scan):
    """pytorch/pytorch#12167"""
    cell, xs, lengths = drawn(user_cells.NormalisedLSTM.init, 3, 4), normal(2, 5, 3), np.int32([5, 3])
    scaled = cell.replace(u=10 * cell.u)
    assert_close(scan(scaled, xs, lengths=lengths), scan(cell, xs, lengths=lengths), tolerance=1e-4)


def test_the_lstm_memory_at_every_step(scan):
    """pytorch/pytorch#31423"""
    cell = jaxrnn.WithState(jaxrnn.LSTM(zeros(1, 4), zeros(1, 4), np.float32([0, 0, 1, 0])))
    _, (_, states) = jax.device_get(scan(cell, zeros(3, 1)))
    assert_close(states.c, [[0.380797], [0.571196], [0.666395]])
    _, (_, later) = scan(cell, zeros(2, 1), state=jaxrnn.LSTMState(states.h[0], states.c[0]))
    assert_close(later.c, states.c[1:])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 2e-5), pytest.param(np.float64, 1e-12, marks=pytest.mark.float64)]
)
def test_a_tiny_state_over_ten_thousand_steps(dtype, tolerance):
    """jax-ml/jax#36799"""
    cell = jax.tree.map(lambda weight: weight.astype(dtype), drawn(jaxrnn.Elman.init, 1, 3))
    xs = normal(1, 10_000, 1).astype(dtype)
    assert_close(jaxrnn.scan(cell, xs), oracles.scan(cell, xs), tolerance)


def test_checkpoint_blocks_with_a_short_last_one(scan):
    """jax-ml/jax#2139"""
    run = jax.jit(jax.value_and_grad(lambda cell, xs: scan(cell, xs, checkpoint=4)[0], (0, 1)))
    state, (by_cell, by_input) = run(DECAY, np.ones(10, np.float32))
    powers = np.arange(10)
    assert_close((state, by_cell.w, by_input), (1.998047, (powers * 0.5 ** (powers - 1)).sum(), 0.5 ** powers[::-1]))


def test_checkpointing_keeps_few_states():
    """jax-ml/jax#2139"""
    cell, xs = drawn(jaxrnn.LSTM.init, 1, 64), zeros(4, 2500, 1)

    def memory(checkpoint):
        gradient = jax.jit(jax.grad(lambda cell, xs: jaxrnn.scan(cell, xs, checkpoint=checkpoint)[0].h.sum()))
        return gradient.lower(cell, xs).compile().memory_analysis().temp_size_in_bytes

    assert memory(True) < memory(False) / 10


def test_done_flags_reset_the_step_after_them(scan):
    """FLAIROx/JaxMARL#119"""
    resets = jaxrnn.resets_from_dones(np.array([0, 1, 0, 0]), False)
    assert resets.tolist() == [False, False, True, False]
    assert_close(scan(Sum(), np.float32([1, 2, 3, 4]), resets=resets)[1], [1, 3, 3, 7])


def test_the_gru_gates_are_reset_then_update(scan):
    """keras-team/keras#15915"""
    cell = jaxrnn.GRU(zeros(1, 3), zeros(1, 3), np.float32([0, 2, 1]), zeros(1))
    assert_close(scan(cell, zeros(1, 1))[0], [0.090784])


def test_padding_with_infinity_and_nan(scan):
    """keras-team/keras#2819"""
    run = jax.jit(jax.grad(functools.partial(scan, lengths=2), (0, 1), has_aux=True))
    (by_cell, by_input), ys = run(DECAY, np.float32([1, 2, np.inf, np.nan]))
    assert_close((ys, by_input, by_cell.w), ([1, 2.5, 0, 0], [0.5, 1, 0, 0], 1))


@pytest.mark.parametrize(("steps", "length", "mean"), [(4, 2, 3), (8, 2, 3), (4, 0, 0)])
def test_padding_does_not_shrink_a_mean_loss(steps, length, mean):
    """tensorflow/tensorflow#39146"""
    errors, mask = np.float32([2, 4] + [np.nan] * (steps - 2)), np.arange(steps) < length
    results = jax.jit(jax.value_and_grad(jaxrnn.l1_loss))(errors, zeros(steps), mask=mask)
    assert_close(results, (mean, mask / 2))


def test_values_cross_truncated_windows_and_gradients_do_not(scan):
    """keras-team/keras#4188"""

    def last_output(xs):
        state, first = scan(Sum(), xs[:3])
        _, second = scan(Sum(), xs[3:], state=jax.lax.stop_gradient(state))
        return second[-1], jnp.concatenate([first, second])

    results = jax.jit(jax.grad(last_output, has_aux=True))(np.float32([1, 2, 3, 4, 5, 6]))
    assert_close(results, ([0, 0, 0, 1, 1, 1], [1, 3, 6, 10, 15, 21]))


def test_the_gradient_of_a_weight_at_each_step(scan):
    """pytorch/pytorch#1407"""
    cell = jaxrnn.as_cell(lambda w, h, x: ((w + x[0]) * h + x[1],) * 2, DECAY.w, lambda _: 0.0, input_rank=0)
    gradient = jax.jit(jax.grad(lambda cell, xs: scan(cell, xs)[0], (0, 1)))
    by_cell, (by_step, by_state) = gradient(cell, (zeros(3), np.ones(3, np.float32)))
    assert_close((by_state, by_step, by_cell.params), ([0.25, 0.5, 1], [0, 0.5, 1.5], 2))


@pytest.mark.parametrize("backend", ["reference", "scan", "auto"])
def test_attention_over_an_empty_row_adds_no_gradient(backend):
    """A plain masked `lax.scan` gives a finite loss here, and NaN gradients."""

    def step(w, h, x, *, context):
        memory, present = context
        h = jnp.tanh(x + jax.nn.softmax(jnp.where(present, memory @ (w @ h), -jnp.inf)) @ memory)
        return h, h

    def loss(cell, memory, present, xs, lengths):
        return jaxrnn.scan(cell, xs, lengths=lengths, context=(memory, present), backend=backend)[1].sum()

    cell, gradient = jaxrnn.as_cell(step, normal(3, 3), lambda _: jnp.ones(3)), jax.jit(jax.grad(loss, (0, 1)))
    arrays = normal(2, 4, 3), np.array([[0, 0, 0, 0], [1, 1, 0, 0]], bool), normal(2, 5, 3), np.int32([0, 3])
    by_cell, by_memory = jax.device_get(gradient(cell, *arrays))
    assert_close((by_cell, by_memory[1:]), gradient(cell, *(array[1:] for array in arrays)))
    assert not by_memory[0].any()
