"""`step`, `encode` and `initial_state`."""

import jax
import numpy as np
import oracles
import pytest
import user_cells
from support import BACKENDS, assert_close, drawn, normal, total
from user_cells import Sum

import jaxrnn
from jaxrnn import Bidirectional, Residual, Stack

GRU, LINEAR = drawn(jaxrnn.GRU.init, 3, 5), drawn(jaxrnn.Linear.init, 5, 2)
XS, LENGTHS = np.float32([[1, 2, 4], [8, 16, np.nan], [np.nan] * 3]), np.int32([3, 2, 0])


@pytest.mark.parametrize("batch", [(), (2, 3)], ids=str)
def test_step_takes_any_batch_axes(batch):
    x = normal(*batch, 3)
    expected, _ = oracles.scan(GRU, x.reshape(-1, 1, 3))
    assert_close(jaxrnn.step(GRU, x), (expected.reshape(*batch, 5),) * 2)


def test_step_resets_before_it_reads_even_when_masked():
    flags = {"mask": np.array([1, 1, 0, 0]), "resets": np.array([0, 1, 0, 1])}
    results = jaxrnn.step(Sum(), np.float32([1, 1, np.nan, np.nan]), state=np.full(4, 5, np.float32), **flags)
    assert_close(results, ([6, 1, 5, 0], [6, 1, 0, 0]))


def test_step_passes_context_and_a_key():
    cell, x, context = drawn(user_cells.Conditioned.init, 3, 5), normal(2, 3), normal(2, 5)
    state, y = jaxrnn.step(Stack((cell, jaxrnn.Dropout(0.5))), x, context=context, key=jax.random.key(0))
    expected, _ = oracles.scan(cell, x[:, None], context=context)
    assert_close(state, (expected, ()))
    assert set(np.round(np.asarray(y) / expected, 3).ravel()) == {0, 2}


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: Stack((Sum(), layer)), Residual])
def test_step_refuses_a_bidirectional_layer(wrap):
    with pytest.raises(TypeError, match=r"cannot run one step at a time.*jaxrnn\.scan"):
        jaxrnn.step(wrap(Bidirectional(Sum(), Sum())), XS[0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_encode_and_its_gradient_match_the_last_real_output(backend):
    xs, lengths = normal(3, 4, 3), np.int32([4, 2, 0])
    last = (np.arange(4) == lengths[:, None] - 1)[..., None]

    def encoded(cell):
        return jaxrnn.encode(cell, xs, lengths=lengths, backend=backend)

    def picked(cell):
        return jax.numpy.where(last, jaxrnn.scan(cell, xs, lengths=lengths, backend="scan")[1], 0).sum(1)

    actual, expected = jax.jit(lambda c: [(f(c), jax.grad(lambda c, f=f: total(f(c)))(c)) for f in (encoded, picked)])(
        GRU
    )
    assert_close(actual, expected)


def plus_one(x):
    return x + 1


@pytest.mark.parametrize(
    ("layer", "options", "expected"),
    [
        (Sum(), {"state": np.float32([100, 100, 100])}, [107, 124, 0]),
        (Sum(), {"mask": np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1]])}, [3, 0, 0]),
        (user_cells.Decay(np.float32(0.5)), {"reverse": True}, [3, 16, 0]),
        (Stack((Sum(), Sum())), {}, [11, 32, 0]),
        (Stack((Stack((Sum(), plus_one)), plus_one)), {}, [9, 26, 2]),
        (Residual(Sum()), {}, [11, 40, 0]),
        (Bidirectional(Sum(), user_cells.Decay(np.float32(0.5))), {}, [[7, 3], [24, 16], [0, 0]]),
        (Stack((Bidirectional(Sum(), Sum(), "sum"), Sum())), {}, [28, 72, 0]),
    ],
    ids=["state", "mask", "reverse", "deep", "stateless-after", "residual", "bidirectional", "after-bidirectional"],
)
def test_encode_worked_examples(layer, options, expected):
    assert_close(jaxrnn.encode(layer, XS, lengths=LENGTHS, **options), expected)


def test_encode_time_major_and_unbatched():
    assert_close(jaxrnn.encode(Sum(), XS.T, lengths=LENGTHS, time_major=True), [7, 24, 0])
    assert_close(jaxrnn.encode(Sum(), XS[0]), 7)


def test_encode_of_no_steps_is_zeros_through_the_layers_behind():
    assert_close(jaxrnn.encode(Stack((GRU, LINEAR)), normal(2, 0, 3)), np.stack([LINEAR.bias] * 2))


@pytest.mark.parametrize(
    ("layer", "options", "error", "message"),
    [
        (Sum(), {"resets": np.zeros((3, 3), bool)}, ValueError, "takes no resets"),
        (Sum(), {"length": LENGTHS}, TypeError, "no option 'length'.*lengths"),
        (jaxrnn.Dropout(0.5), {}, ValueError, "needs a recurrent layer"),
        (Stack((plus_one,), input_rank=0), {}, ValueError, "needs a recurrent layer"),
        (Residual(Bidirectional(Sum(), Sum(), "sum")), {}, ValueError, "no meaning"),
    ],
    ids=["resets", "unknown-option", "stateless", "stateless-stack", "skip-around-both-directions"],
)
def test_encode_refuses(layer, options, error, message):
    with pytest.raises(error, match=message):
        jaxrnn.encode(layer, XS, **options)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)], ids=str)
def test_initial_state_repeats_the_layers_own(batch):
    model = Stack((drawn(user_cells.Singular.init, 3, 5), LINEAR, drawn(jaxrnn.LSTM.init, 2, 4)))
    zeros = np.zeros((*batch, 4))
    assert_close(jaxrnn.initial_state(model, batch), (np.ones((*batch, 5)), (), jaxrnn.LSTMState(zeros, zeros)))
