"""The one rule for padding and packing, in every combination of the arguments that it covers."""

import itertools

import catalog
import conformance
import hypothesis
import jax
import numpy as np
import oracles
import pytest
import user_cells
from conformance import ROWS, STEPS, check, draw_problem
from hypothesis import strategies
from hypothesis.extra.numpy import arrays
from support import BACKENDS, assert_close, drawn, normal, total

import jaxrnn

ELMAN, LSTM = catalog.BY_NAME["Elman"], catalog.BY_NAME["LSTM"]
COMBINATIONS = [c for count in range(4) for c in itertools.combinations(("lengths", "mask", "resets"), count)]

every_backend = pytest.mark.parametrize("backend", BACKENDS)
both_directions = pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])


@pytest.mark.parametrize(
    ("reverse", "resets", "mask", "final", "ys"),
    [
        (False, [0, 0, 1, 0], [1, 1, 1, 1], 12, [101, 103, 4, 12]),
        (False, [1, 0, 0, 0], [1, 1, 1, 1], 15, [1, 3, 7, 15]),
        (False, [0, 0, 1, 0], [1, 1, 0, 1], 8, [101, 103, 0, 8]),
        (False, [0, 0, 0, 1], [1, 1, 1, 0], 0, [101, 103, 107, 0]),
        (True, [0, 0, 1, 0], [1, 1, 1, 1], 3, [3, 2, 112, 108]),
        (True, [1, 0, 0, 0], [1, 1, 1, 1], 115, [115, 114, 112, 108]),
        (True, [0, 0, 1, 0], [1, 0, 0, 1], 1, [1, 0, 0, 108]),
        (True, [0, 1, 0, 0], [0, 1, 1, 1], 0, [0, 114, 112, 108]),
    ],
)
@pytest.mark.parametrize("scan", [jaxrnn.scan, oracles.scan], ids=["library", "oracle"])
def test_worked_examples(scan, reverse, resets, mask, final, ys):
    flags = {"resets": np.array([resets], bool), "mask": np.array([mask], bool)}
    results = scan(user_cells.Sum(), np.float32([[1, 2, 4, 8]]), state=np.float32([100]), reverse=reverse, **flags)
    assert_close(results, ([final], [ys]))


@every_backend
@both_directions
@pytest.mark.parametrize("options", COMBINATIONS, ids=lambda options: "+".join(options) or "none")
def test_every_combination(options, reverse, backend):
    check(ELMAN.layer, draw_problem(ELMAN, ("state", *options)), backend=backend, reverse=reverse)


@every_backend
@both_directions
@hypothesis.settings(max_examples=10)
@hypothesis.given(
    lengths=arrays(np.int32, ROWS, elements=strategies.integers(0, STEPS), fill=strategies.nothing()),
    mask=arrays(bool, (ROWS, STEPS), fill=strategies.nothing()),
    resets=arrays(bool, (ROWS, STEPS), fill=strategies.nothing()),
)
def test_any_flags(reverse, backend, lengths, mask, resets):
    problem = draw_problem(ELMAN, flags={"lengths": lengths, "mask": mask, "resets": resets})
    check(ELMAN.layer, problem, backend=backend, reverse=reverse)


@every_backend
@pytest.mark.parametrize(
    ("batch", "time_major"), [((), False), ((), True), ((ROWS,), True), ((2, 4), False), ((2, 4), True)], ids=str
)
def test_layouts_and_batch_axes(batch, time_major, backend):
    entry = catalog.BY_NAME["conditioned"]
    flags = {name: value if batch else value[4:5] for name, value in conformance.corner_flags().items()}
    check(entry.layer, draw_problem(entry, flags=flags), backend=backend, batch=batch, time_major=time_major)


@both_directions
@pytest.mark.parametrize(("name", "checkpoint"), [("learned-start", 4), ("conditioned", True)])
def test_checkpointing_changes_nothing(name, checkpoint, reverse):
    entry = catalog.BY_NAME[name]
    check(entry.layer, draw_problem(entry), backend="auto", reverse=reverse, checkpoint=checkpoint)


def test_reversing_a_bidirectional_model_turns_both_directions():
    entry = catalog.BY_NAME["tagger"]
    check(entry.layer, draw_problem(entry, ("lengths", "resets")), backend="auto", reverse=True, time_major=True)


@every_backend
def test_a_batch_with_no_real_step_has_zero_gradients_where_the_cell_is_singular(backend):
    entry = catalog.BY_NAME["singular"]
    problem = draw_problem(entry, flags=conformance.corner_flags() | {"lengths": np.zeros(ROWS, np.int32)})
    problem["state"][:] = 0
    check(entry.layer, problem, backend=backend)


@every_backend
def test_an_empty_row_may_hold_a_state_where_the_cell_is_singular(backend):
    entry = catalog.BY_NAME["singular"]
    problem = draw_problem(entry)
    problem["state"][problem["lengths"] == 0] = 0
    check(entry.layer, problem, backend=backend)


@every_backend
@pytest.mark.parametrize("steps", [1, 2])
def test_very_short_sequences(steps, backend):
    flags = conformance.corner_flags()
    flags = {"lengths": flags["lengths"].clip(0, steps), "mask": flags["mask"][:, :steps]}
    check(ELMAN.layer, draw_problem(ELMAN, ("state", "lengths"), flags), backend=backend)


@every_backend
def test_a_time_axis_of_zero_returns_the_state_that_came_in(backend):
    state, flags = normal(2, 5), np.zeros((2, 0), bool)

    def run(state):
        return jaxrnn.scan(ELMAN.layer, normal(2, 0, 3), state=state, mask=flags, resets=flags, backend=backend)

    assert_close(run(state), (state, np.zeros((2, 0, 5))))
    assert_close(jax.jit(jax.grad(lambda state: total(run(state))))(state), np.cos(state))


@every_backend
def test_a_batch_of_zero_rows(backend):
    results = jaxrnn.scan(ELMAN.layer, normal(0, 4, 3), lengths=np.zeros(0, np.int32), backend=backend)
    assert_close(results, (np.zeros((0, 5)), np.zeros((0, 4, 5))))


@every_backend
def test_chunks_equal_one_long_run(backend):
    problem = draw_problem(LSTM, ("state", "mask", "resets"))
    state, chunks = problem["state"], []
    for start in range(0, STEPS, 2):
        chunk = {name: problem[name][:, start : start + 2] for name in ("xs", "mask", "resets")}
        state, ys = jaxrnn.scan(LSTM.layer, **chunk, state=state, backend=backend)
        chunks.append(ys)
    assert_close((state, np.concatenate(chunks, 1)), oracles.scan(LSTM.layer, **problem))


@every_backend
@both_directions
def test_nan_in_a_real_input_stays_in_its_row_and_its_piece(reverse, backend):
    xs, resets = normal(3, 6, 3), np.zeros((3, 6), bool)
    resets[1, [1, 4]] = True
    _, clean = oracles.scan(LSTM.layer, xs, resets=resets, reverse=reverse)
    xs[1, 2, 0] = np.nan
    state, ys = jax.device_get(jaxrnn.scan(LSTM.layer, xs, resets=resets, reverse=reverse, backend=backend))
    spoiled = np.zeros((3, 6), bool)
    spoiled[1, [1, 2] if reverse else [2, 3]] = True
    assert np.isnan(ys[spoiled]).all()
    assert_close(ys[~spoiled], clean[~spoiled])
    assert np.isfinite(state).all()


@pytest.mark.parametrize(("input_size", "hidden_size", "rows"), [(1, 1, 1), (2, 7, 3), (33, 100, 13)])
def test_odd_sizes(input_size, hidden_size, rows):
    layer = drawn(jaxrnn.GRU.init, input_size, hidden_size)
    layer = jax.tree.map(lambda weight: weight / hidden_size**0.5, layer)
    problem = {"xs": normal(rows, 4, input_size), "lengths": (np.arange(rows, dtype=np.int32) + 3) % 5}
    check(layer, problem, backend="kernel")
