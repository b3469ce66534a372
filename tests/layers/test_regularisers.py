"""Variational dropout, RecurrentDropout, Zoneout and WeightDrop, with a key. The conformance suite has none."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import GRU, LSTM, Dropout, RecurrentDropout, Stack, WeightDrop, Zoneout

KEY, ONES = jax.random.key(0), np.ones((2, 6, 64), np.float32)


def run(layer, xs=ONES, **options):
    return jax.tree.map(np.asarray, jaxrnn.scan(layer, xs, **{"key": KEY, "backend": "reference"} | options))


class Reader(jaxrnn.Cell):
    """Outputs its state of ones as its weights read it."""

    state_weight: jax.Array

    def initial_state(self):
        return jnp.ones(len(self.state_weight))

    def __call__(self, state, x):
        return state, (state @ self.state_weight) * x


READER = Reader(np.eye(64, dtype=np.float32))
COUNTER = jaxrnn.as_cell(lambda _, count, x: (count + x,) * 2, (), lambda _: jnp.zeros(64))


@pytest.mark.parametrize("layer", [Dropout(0.5, variational=True), RecurrentDropout(READER, 0.5)])
def test_a_rows_mask_is_constant_in_time(layer):
    ys = run(layer)[1]
    assert set(np.unique(ys)) == {0, 2}
    assert (ys == ys[:, :1]).all()
    assert (ys[0] != ys[1]).any()
    assert (run(layer, key=None)[1] == 1).all()


@pytest.mark.parametrize(
    "layer", [Dropout(0.2, variational=True), RecurrentDropout(READER, 0.2), WeightDrop(READER, 0.2)]
)
def test_each_layer_draws_its_own_mask_at_its_rate(layer):
    twice = Stack((layer, layer))
    ys = jax.vmap(lambda key: jaxrnn.scan(twice, ONES, key=key)[1])(jax.random.split(KEY, 50))
    assert np.mean(ys != 0) == pytest.approx(0.8 * 0.8, abs=0.03)
    assert np.max(ys) == pytest.approx(1 / 0.8**2)


@pytest.mark.parametrize(
    "cell",
    [
        drawn(GRU.init, 3, 4),
        drawn(GRU.init, 3, 4, reset_after=False),
        drawn(jaxrnn.PeepholeLSTM.init, 3, 4),
        drawn(jaxrnn.ProjectedLSTM.init, 3, 5, 4),
        drawn(jaxrnn.SLSTM.init, 3, 4),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_recurrent_dropout_equals_dropping_rows_of_the_state_weight(cell):
    xs, masks = normal(1, 6, 3), np.array([*itertools.product([0, 2], repeat=4)])
    ys = run(RecurrentDropout(cell, 0.5), np.repeat(xs, 4, axis=0))[1]
    candidates = [oracles.scan(cell.replace(state_weight=mask[:, None] * cell.state_weight), xs)[1] for mask in masks]
    errors = np.abs(ys[:, None] - np.concatenate(candidates)).max((2, 3))
    assert errors.min(1).max() < 1e-5
    assert len(set(errors.argmin(1))) > 1


def test_recurrent_dropout_of_a_stack_leaves_what_passes_between_its_layers():
    cells = [drawn(GRU.init, 3, 3, seed=seed) for seed in (0, 1)]
    model, xs = Stack(cell.replace(state_weight=0 * cell.state_weight) for cell in cells), normal(2, 6, 3)
    assert_close(run(RecurrentDropout(model, 0.5), xs), oracles.scan(model, xs))


def test_recurrent_dropout_reaches_a_state_that_is_output_as_it_is():
    state, ys = run(RecurrentDropout(jaxrnn.as_cell(lambda _, s, x: (s, s), (), lambda _: jnp.ones(64)), 0.5))
    assert set(np.unique(ys)) == {0, 2}
    assert (state == 1).all()


def test_zoneout_holds_entries_anew_at_each_row_and_step():
    state, ys = run(Zoneout(COUNTER, 0.25))
    moved = np.diff(ys, axis=1, prepend=0)
    assert set(np.unique(moved)) == {0, 1}
    assert moved.mean() == pytest.approx(0.75, abs=0.05)
    assert len(np.unique(moved.reshape(-1, 64), axis=0)) == 12
    assert (state == ys[:, -1]).all()


def test_zoneout_without_a_key_is_its_expectation():
    assert_close(run(Zoneout(COUNTER, 0.25), key=None)[1][0, :, 0], 0.75 * np.arange(1, 7))


def test_zoneout_outputs_the_held_state_in_half_precision():
    cell = drawn(LSTM.init, 3, 5, dtype=jnp.bfloat16)
    state, ys = run(Zoneout(cell, 0.5), normal(2, 6, 3).astype(jnp.bfloat16))
    assert ys.dtype == jnp.bfloat16
    assert (ys[:, -1] == state.h.astype(jnp.bfloat16)).all()


def test_zoneout_takes_a_rate_for_each_part_of_the_state():
    cell = jaxrnn.WithState(Zoneout(drawn(LSTM.init, 3, 64), jaxrnn.LSTMState(h=0.0, c=0.5)))
    _, (_, states) = run(cell, normal(2, 6, 3))
    assert np.mean(np.diff(states.h, axis=1) == 0) == 0
    assert np.mean(np.diff(states.c, axis=1) == 0) == pytest.approx(0.5, abs=0.07)


def test_a_wrappers_mask_is_independent_of_its_cells():
    cell = jaxrnn.as_cell(lambda _, s, x, *, key: Dropout(0.5)((), x, key=key)[1:] * 2, (), lambda _: jnp.zeros(64))
    assert np.mean(run(Zoneout(cell, 0.5), np.ones((20, 1, 64), np.float32))[1] != 0) == pytest.approx(0.25, abs=0.05)


def test_weight_drop_has_one_mask_for_the_batch_and_its_gradient():
    layer = WeightDrop(READER, 0.5)
    ys = run(layer)[1]
    assert set(np.unique(ys)) == {0, 2}
    assert (ys == ys[0, 0]).all()
    assert (ys != run(layer, key=jax.random.key(1))[1]).any()
    gradient = jax.grad(lambda layer: jaxrnn.scan(layer, ONES, key=KEY)[1].sum())(layer).cell.state_weight
    assert_close(np.diag(gradient), ys.sum((0, 1)))


def test_weight_drop_drops_only_the_named_weights():
    layer = WeightDrop(
        Stack((jaxrnn.Linear(np.eye(64, dtype=np.float32), np.full(64, 10, np.float32)),)), 0.5, "weight"
    )
    assert set(np.unique(run(layer)[1])) == {10, 12}


def test_variational_dropout_is_never_silently_off():
    with pytest.raises(TypeError, match="Dropout needs the extra 'sequence_key'"):
        jaxrnn.call(Dropout(0.5, variational=True), (), ONES[0, 0], key=KEY)


@pytest.mark.parametrize("wrapper", [RecurrentDropout, Zoneout, WeightDrop])
def test_bad_arguments(wrapper):
    with pytest.raises(ValueError, match=rf"{wrapper.__name__}'s rate .* must be in \[0, 1\)"):
        wrapper(READER, 1.0)
    with pytest.raises(TypeError, match="rate must be a Python number"):
        wrapper(READER, None)
    with pytest.raises(TypeError, match=r"must be a jaxrnn\.Cell"):
        run(wrapper(GRU, 0.5))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (RecurrentDropout(drawn(jaxrnn.MinGRU.init, 64, 2), 0.5), "none in MinGRU does. Use Zoneout"),
        (RecurrentDropout(drawn(jaxrnn.LRU.init, 64, 2), 0.5), "none in LRU does"),
        (RecurrentDropout(drawn(jaxrnn.Linear.init, 64, 2), 0.5), "Linear has none"),
        (Zoneout(drawn(jaxrnn.Linear.init, 64, 2), 0.5), "Linear has none"),
        (Zoneout(COUNTER, (0.1, 0.2)), "structure of the state"),
        (Zoneout(jaxrnn.as_cell(lambda _, s, x: (x, x), (), lambda _: jnp.zeros(2)), 0.5), "a state like the one"),
        (WeightDrop(drawn(jaxrnn.MinGRU.init, 64, 2), 0.5), r"which has \('input_weight', 'bias'\)"),
        (WeightDrop(drawn(jaxrnn.IndRNN.init, 64, 2), 0.5), "would explode"),
    ],
)
def test_cells_for_which_it_makes_no_sense(layer, message):
    with pytest.raises(ValueError, match=message):
        run(layer)
