"""The back ends against the definition, on cells that nobody wrote.

`make soak ARGS="-s -k many_cells"` prints a line for each trial, and JAXRNN_SEEDS=200:300 chooses the trials.
"""

import collections
import gc
import os

import hypothesis
import jax
import numpy as np
import pytest
from comparison import TOLERANCE, Mismatch, compare, shrunk
from planted_faults import FAULTS, plant, tail_counted_twice, term_of_a_shared_weight_dropped
from random_cells import SOAK, Recipe, Trial, draw_trial
from random_operations import NEWER, SUPPORTED

from jaxrnn.backends.cpu import maths, operations

long = pytest.mark.skipif(not SOAK, reason="runs in make soak")


@pytest.fixture(autouse=True)
def _rare_collections():
    """Tracing makes so many objects that looking for cycles among them would take much of the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    yield
    gc.set_threshold(*thresholds)


@hypothesis.settings(max_examples=3, phases=[hypothesis.Phase.generate])
@hypothesis.given(hypothesis.strategies.integers(0, 2**32 - 1))
def test_random_cells(seed):
    trial = draw_trial(seed)
    compare(trial.replace(recipes=trial.recipes[:3]))


@long
def test_many_cells():
    counts, failures = collections.Counter(), {}
    for seed in range(*map(int, os.environ.get("JAXRNN_SEEDS", "0:1100").split(":"))):
        try:
            trial = draw_trial(seed)
            if len(trial.recipes) == 1 and not trial.compiled:
                compare(trial.replace(varied=()))  # without a gradient, the loop is another one
            counts += compare(trial)
            print(f"seed {seed} agrees; so far {dict(counts)}", flush=True)
        except Exception as error:
            failures[seed] = repr(error)
            print(f"seed {seed} FAILS: {error!r}", flush=True)
        if seed % 200 == 0:
            jax.clear_caches()
    assert not failures, shrunk(draw_trial(min(failures)))


def alone(name):
    """A cell in which the operation is on the way from the state to the new state."""
    return Recipe((("add", 0, 1, 3), (name, 0, 1, 3)), (((3,), 0),))


def test_the_operations_reach_all_that_the_kernel_has(monkeypatch):
    reached = set()

    def noting(name, function):
        return lambda *arguments: reached.add(name) or function(*arguments)

    for table in operations.RULES, maths.FUNCTIONS:
        for name, function in table.items():
            monkeypatch.setitem(table, name, noting(name, function))
    small = Trial((), input_width=3, batch=(2,), steps=2, given=(), hurried=True)
    trials = [small.replace(recipes=tuple(map(alone, list(SUPPORTED)[part::3]))) for part in range(3)]
    for trial in (
        *trials,
        small.replace(recipes=(alone("relu"), alone("forward rule")), wrapper="shard_map", compiled=True),
    ):
        assert compare(trial)["kernel"] == len(trial.recipes)
    assert {*operations.RULES, *maths.FUNCTIONS} - reached == NEWER.keys() - SUPPORTED.keys()


def test_a_trial_with_a_planted_fault_fails_and_shrinks_to_its_cause(monkeypatch):
    plant(term_of_a_shared_weight_dropped, monkeypatch)
    cause = Recipe((("right matmul", 0, 0, 3),) * 2, (((3,), 0),), ())
    trial = Trial((cause, Recipe((), outputs=())), given=(), hurried=True)
    with pytest.raises(Mismatch, match=r"weights.*\(3, 3\)"):
        compare(trial)
    assert shrunk(trial).recipes == (cause,)


def test_a_fault_in_the_last_lanes_is_found(monkeypatch):
    plant(tail_counted_twice, monkeypatch)
    with pytest.raises(Mismatch, match="auto"):
        compare(Trial((Recipe((("softmax", 0, 0, 17),), (((17,), 0),)),), given=()))


@long
def test_an_error_that_is_only_rounding_is_cleared_in_float64(monkeypatch):
    monkeypatch.setitem(TOLERANCE, np.float32, 1e-8)
    recipe = Recipe((("add", 0, 1, 12), ("gates", 0, 0, 12), ("exact gelu", 0, 0, 12)))
    assert compare(Trial((recipe,), steps=11))["rerun in float64"] == 1


@long
@pytest.mark.parametrize("fault", FAULTS)
def test_random_cells_find_a_planted_fault(fault, monkeypatch):
    plant(fault, monkeypatch)
    cells = 0
    with pytest.raises(Mismatch):
        for trial in map(draw_trial, range(50)):
            cells += len(trial.recipes)
            compare(trial)
    print(f"{fault.__name__}: found within {cells} cells")
