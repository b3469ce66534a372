"""Rounding errors over long sequences, and values that fade to nothing."""

import jax
import numpy as np
import pytest
from random_cells import SOAK
from support import drawn, normal, widened

import jaxrnn

STEPS, WIDTH = 100_000, 8


def small(init):
    return jax.tree.map(lambda leaf: leaf / 2, drawn(init, 2, WIDTH))


def slow_to_forget(cell, gate):
    """With a gate that keeps all but about a thousandth of the state, errors add up over many steps."""
    return cell.replace(bias=cell.bias + np.float32(7) * (np.arange(len(cell.bias)) // WIDTH == gate))


CELLS = {
    "GRU with a long memory": lambda: slow_to_forget(small(jaxrnn.GRU.init), gate=1),
    "LSTM with a long memory": lambda: slow_to_forget(small(jaxrnn.LSTM.init), gate=1),
    **{
        name: lambda name=name: small(getattr(jaxrnn, name).init)
        for name in ("Elman", "GRU", "LSTM", "PeepholeLSTM", "SLSTM", "IndRNN", "MinGRU", "MinLSTM", "LRU")
    },
}


@pytest.mark.float64
@pytest.mark.parametrize("name", CELLS if SOAK else ["GRU with a long memory"])
def test_the_error_over_a_long_sequence_is_within_twice_that_of_lax_scan(name):
    def run(backend, cell, xs, cotangents):
        ys, pull_back = jax.vjp(lambda cell, xs: jaxrnn.scan(cell, xs, backend=backend)[1], cell, xs)
        return ys, *pull_back(cotangents)

    def flat_results(*arguments):
        results = widened(jax.jit(run, static_argnums=0)(*arguments))
        return [np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(part)]) for part in results]

    arguments = CELLS[name](), normal(STEPS, 2), normal(STEPS, WIDTH)
    exact = flat_results("reference", *widened(arguments))
    kernel, plain = (
        np.array([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(results, exact, strict=True)])
        for results in (flat_results(backend, *arguments) for backend in ("kernel", "reference"))
    )
    assert (plain < 1e-3).all()  # or the cell is chaotic, and the comparison says nothing
    assert (kernel <= 2 * plain).all()


def test_a_vanishing_gradient_goes_from_normal_numbers_straight_to_zero():
    """Denormal numbers, which lie between, take some processors a hundred times as long."""
    cell = jaxrnn.as_cell(lambda _, h, x: (h / 2 + x, ()), (), lambda _: 0.0, input_rank=0)
    gradient = jax.jit(jax.grad(lambda xs: jaxrnn.scan(cell, xs, backend="kernel")[0]))(np.ones(160, np.float32))
    ages = np.arange(160)[::-1]
    np.testing.assert_array_equal(gradient, np.where(ages <= 126, 0.5**ages, 0))
