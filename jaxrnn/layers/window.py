"""A fixed window over the latest inputs."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxrnn import weights
from jaxrnn.cell import Cell, static
from jaxrnn.checks import check_count


class Window(Cell):
    """y = [x(t - size + 1), ..., x(t)], with zeros for the steps before the first.

    Between an `Embedding` and a perceptron, it makes the language model of Bengio et al. (2003).

    >>> jaxrnn.scan(jaxrnn.Window(2, 1), jnp.array([[1.0], [2.0], [3.0]]))[1].tolist()
    [[0.0, 1.0], [1.0, 2.0], [2.0, 3.0]]
    """

    size: int = static()
    features: int = static()

    def __post_init__(self) -> None:
        check_count("Window's size", self.size, 1)
        check_count("Window's features", self.features, 1)

    def initial_state(self) -> jax.Array:
        return jnp.zeros(self.size * self.features, jnp.float32)

    def __call__(self, state: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if jnp.shape(x) != (self.features,):
            raise ValueError(
                f"Window was built for inputs of shape {(self.features,)}, but one step's input has shape "
                f"{jnp.shape(x)}. Its features are the size of the output before it."
            )
        window = jnp.concatenate(weights.cast((state[self.features :], x), weights.widened(state, x)))
        return window, window.astype(weights.promoted(x))
