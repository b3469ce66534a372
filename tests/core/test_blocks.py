"""Checkpointing, and long sequences, both of which run a model a block of steps at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, drawn, normal, total

import jaxrnn

DECAY = jaxrnn.as_cell(lambda w, h, x: (w * h + x,) * 2, np.float32(0.5), lambda w: 0.0, input_rank=0)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_blocks_of_four_over_ten_steps():
    final, gradient = jax.value_and_grad(lambda xs: jaxrnn.scan(DECAY, xs, checkpoint=4)[0])(jnp.ones(10))
    assert_close((final, gradient), (1.998047, 0.5 ** np.arange(9, -1, -1)))


@pytest.mark.parametrize("run", [jaxrnn.scan, jaxrnn.encode])
def test_a_checkpoint_changes_no_value_or_gradient(run):
    rng = np.random.default_rng(0)
    model = jaxrnn.Stack((jaxrnn.Dropout(0.3), drawn(jaxrnn.Stack.init, jaxrnn.Elman, 3, (4,), bidirectional=True)))
    options = {"lengths": np.array([8, 0, 3, 7]), "mask": rng.random((4, 8)) < 0.7, "key": jax.random.key(0)}
    options |= {"resets": rng.random((4, 8)) < 0.3} if run is jaxrnn.scan else {}

    def results(**changes):
        def loss(model, xs):
            results = run(model, xs, **options, **changes)
            return total(results), results

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(model, normal(4, 8, 3))

    assert_close(results(checkpoint=True), results(backend="reference"))


def test_what_a_checkpoint_saves_grows_with_the_square_root_of_the_length():
    cell = drawn(jaxrnn.LSTM.init, 1, 64)
    gradient = jax.grad(lambda cell, xs: jaxrnn.encode(cell, xs, checkpoint=True).sum())
    short, long = (temporary_bytes(gradient, cell, normal(4, steps, 1)) for steps in (400, 40_000))
    assert long < 12 * short


def test_encoding_a_long_sequence_keeps_nothing_for_each_step():
    model, xs = drawn(jaxrnn.Stack.init, jaxrnn.GRU, 2, (32, 32)), normal(1, 1_000_000, 2)
    assert temporary_bytes(jaxrnn.encode, model, xs) < 1.5 * xs.nbytes


def test_a_long_sequence_gives_the_same_results_in_blocks():
    xs = np.ones(20_000, np.float32)
    total_so_far = DECAY.replace(params=np.float32(1))
    _, ys = jaxrnn.scan(jaxrnn.Stack((total_so_far, jnp.negative)), xs, lengths=19_000, reverse=True)
    assert_close(ys, np.minimum(np.arange(20_000) - 19_000, 0))


@pytest.mark.parametrize("checkpoint", [-1, 2.5, "yes"])
def test_a_bad_checkpoint_is_named(checkpoint):
    with pytest.raises(ValueError, match="checkpoint must be"):
        jaxrnn.scan(DECAY, np.ones(3, np.float32), checkpoint=checkpoint)
