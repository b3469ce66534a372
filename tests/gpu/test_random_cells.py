"""The GPU kernel on cells that nobody wrote. It may refuse one, but what it takes is right and compiles."""

import contextlib

import comparison
import h100
import hopper
import jax
import numpy as np
import pytest
import random_cells
from random_cells import SOAK
from support import widened

from jaxrnn.backends import gpu
from jaxrnn.core import primitive
from jaxrnn.plan import equations as eq

pytestmark = hopper.needs_new_jax
ATTEMPTS = 50


def draw_trial(seed):
    """One cell. Where the draw makes it wide, its parts have to meet."""
    rng = np.random.default_rng(seed)
    width = int(rng.choice([3, 12, 40, 64, 70]))
    recipe = random_cells.draw_recipe(rng, width, "supported", 6)
    trial = random_cells.draw_trial(seed)
    batch = trial.batch if np.prod(trial.batch) < 20 else (9,)
    return trial.replace(recipes=(recipe,), input_width=width, batch=batch, steps=3, encodes=False, wrapper=None)


def is_taken(trial):
    with contextlib.suppress(ValueError):  # a step whose derivative no kernel has
        traced = eq.trace(comparison.differentiated(trial, "kernel"), *trial.arguments(np.float32))
        loops = [equation.params["loop"] for equation in traced.equations if equation.primitive is primitive.loop_p]
        return bool(loops) and not trial.checkpoint and not any(map(gpu.obstacle, loops))
    return False


@pytest.mark.parametrize("number", range(60 if SOAK else 4))
def test_a_random_cell(number):
    with jax.default_matmul_precision("highest"):
        trial = next(filter(is_taken, map(draw_trial, range(number * ATTEMPTS, (number + 1) * ATTEMPTS))))
        kernel, reference = (comparison.differentiated(trial, backend) for backend in ("kernel", "reference"))
        arguments = trial.arguments(np.float32)
        errors = comparison.errors(widened(hopper.run(kernel, *arguments)), widened(jax.jit(reference)(*arguments)))
        assert max(errors.values()) < 2e-4, trial
        if h100.HAS_PLUGIN and not hopper.IS_PRESENT:
            assert "mosaic_gpu" in h100.compiled(kernel, *arguments).as_text()
