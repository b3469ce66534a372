"""Two layers that read a sequence in opposite directions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrnn.cell import Cell, PyTree, nested, static


def _concatenate(forward: jax.Array, backward: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.atleast_1d(forward), jnp.atleast_1d(backward)], axis=-1)


def _sum(forward: jax.Array, backward: jax.Array) -> jax.Array:
    if forward.shape != backward.shape:
        raise ValueError(
            f"Bidirectional cannot add outputs of shapes {forward.shape} and {backward.shape}. "
            'Give both directions one size, or use merge="concat".'
        )
    return forward + backward


MERGES = {"concat": _concatenate, "sum": _sum, "mean": lambda forward, backward: _sum(forward, backward) / 2}


class Bidirectional(Cell):
    """Runs `forward` from each row's start and `backward` from its end (Schuster and Paliwal, 1997).

    Their outputs are aligned in time and joined by `merge`: "concat", "sum", "mean", or a function
    of one step's two outputs. The state is the pair of their states.

    >>> cells = [jaxrnn.GRU.init(jax.random.key(seed), 3, 8) for seed in (0, 1)]
    >>> jaxrnn.scan(jaxrnn.Bidirectional(*cells), jnp.ones((2, 5, 3)))[1].shape
    (2, 5, 16)
    """

    forward: Cell = nested()
    backward: Cell = nested()
    merge: str | Callable[[PyTree, PyTree], PyTree] = static(default="concat")

    def __post_init__(self) -> None:
        if not callable(self.merge) and self.merge not in MERGES:
            raise ValueError(f"merge must be one of {', '.join(map(repr, MERGES))} or a function, not {self.merge!r}.")

    @property
    def input_rank(self) -> PyTree:
        return self.forward.input_rank

    def initial_state(self) -> tuple[PyTree, PyTree]:
        return self.forward.initial_state(), self.backward.initial_state()

    def check_inputs(self, xs: PyTree, real: Callable[[], np.ndarray]) -> None:
        self.forward.check_inputs(xs, real)
        self.backward.check_inputs(xs, real)

    def merged(self, forward: PyTree, backward: PyTree) -> PyTree:
        """One step's output from the two directions' outputs."""
        if callable(self.merge):
            return self.merge(forward, backward)
        return jax.tree.map(MERGES[self.merge], forward, backward)

    def __call__(self, state: PyTree, x: PyTree, **extras: Any) -> tuple[PyTree, PyTree]:
        raise TypeError(
            "A Bidirectional layer cannot run one step at a time, because its backward direction needs the steps that "
            "are still to come. Give jaxrnn.scan the whole sequence, and wrap each direction rather than the pair."
        )
