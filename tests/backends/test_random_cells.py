"""The back ends against the definition, on cells that nobody wrote."""

import hypothesis
import jax
import numpy as np
import pytest
import random_cells
from random_cells import SOAK, SUPPORTED, Recipe, compare, draw_recipe

from jaxrnn.backends.cpu import engine, maths, passes


@hypothesis.settings(max_examples=10_000 if SOAK else 4, phases=[hypothesis.Phase.generate])
@hypothesis.given(random_cells.seeds)
def test_a_random_cell(seed):
    rng = np.random.default_rng(seed)
    recipe = draw_recipe(rng)
    hypothesis.note(recipe)
    compare(recipe, rng, ("auto", "scan") if SOAK else ("auto",))
    if SOAK:
        jax.clear_caches()


def chain(*names):
    """A cell in which every one of `names` is on the way from the state to the new state."""
    operations = [("add", 0, 1, 12)]
    for name in names:
        operations += [(name, 0, 1, 12), ("add", 1, 0, 12)]
    return Recipe(12, (12,), tuple(operations), (0,), (1,), counts=False)


@pytest.mark.parametrize("part", range(5))
def test_every_supported_operation_takes_the_kernel(part):
    compare(chain(*list(SUPPORTED)[part::5]), np.random.default_rng(part), batch=5, steps=4)


@pytest.mark.parametrize("fault", ["a wrong function", "a tail counted twice"])
def test_the_comparison_finds_a_planted_fault(fault, monkeypatch):
    if fault == "a wrong function":
        monkeypatch.setitem(maths.FUNCTIONS, "rsqrt", lambda x: maths.COSTLY["rsqrt"](x) * 1.01)
    else:
        monkeypatch.setattr(passes._Emitter, "without_first", lambda self, count, vector, identity: vector)
    monkeypatch.setattr(engine, "_generator_version", lambda: fault)  # so that no other test gets the faulty kernel
    recipe = Recipe(17, (17,), (("add", 0, 1, 17), ("normalise", 0, 0, 17)), (0,), (0,), counts=False)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        compare(recipe, np.random.default_rng(len(fault)), batch=2, steps=4)


def test_empty_slices_of_a_value_of_width_one():
    operations = ("roll", 0, 1, 1), ("join", 3, 0, 1), ("add", 0, 1, 1)
    compare(Recipe(1, (1,), operations, (0,), (1,), counts=False), np.random.default_rng(0), batch=2, steps=4)
