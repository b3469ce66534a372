"""Cells as a user would write them. Most run on NumPy arrays too, and so are their own float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxrnn


def library_of(x):
    return jnp if isinstance(x, jax.Array) else np


class Sum(jaxrnn.Cell):
    input_rank = 0

    def initial_state(self):
        return jnp.zeros(())

    def __call__(self, state, x):
        return state + x, state + x


class Decay(Sum):
    w: jax.Array

    def __call__(self, state, x):
        return (self.w * state + x,) * 2


class Plain(jaxrnn.Cell):
    """The weights and the state that most cells below share."""

    u: jax.Array
    w: jax.Array

    @classmethod
    def init(cls, key, input_size, hidden_size):
        u = jax.random.normal(key, (input_size + hidden_size, hidden_size))
        return cls(u[:input_size], u[input_size:])

    def initial_state(self):
        return jnp.zeros(len(self.w))


class Leaky(Plain):
    rate: float = jaxrnn.static(default=0.1)

    def __call__(self, state, x):
        h = state + self.rate * (library_of(x).tanh(x @ self.u + state @ self.w) - state)
        return h, h


class ColumnVectors(Plain):
    """Multiplies from the left, and uses one weight twice."""

    def __call__(self, state, x):
        h = library_of(x).tanh(self.u.T @ x + self.w @ state)
        return h, self.w @ h


class Shuffling(Plain):
    """Selects, slices, joins and takes maxima."""

    def __call__(self, state, x):
        xp = library_of(x)
        z = xp.concatenate([x, state]) @ xp.concatenate([self.u, self.w])
        z = xp.where(z > 0, z, 0.1 * z)
        shares = xp.exp(z - z.max())
        h = xp.concatenate([z[2:], z[:2]]) * shares / shares.sum()
        return h, h[1:] - z.max()


class Singular(Plain):
    """Has no derivative where its input or its state is zero."""

    def initial_state(self):
        return jnp.ones(len(self.w))

    def __call__(self, state, x):
        xp = library_of(x)
        h = xp.tanh((x / xp.linalg.norm(x)) @ self.u + (state / xp.linalg.norm(state)) @ self.w)
        return h, h / xp.linalg.norm(h)


class Nested(Plain):
    """Its input, state and output are all pytrees, with leaves of several ranks."""

    @property
    def input_rank(self):
        return {"features": 1, "gain": 0}

    def initial_state(self):
        return {"h": jnp.zeros(len(self.w)), "more": (jnp.ones(()), None)}

    def __call__(self, state, x):
        h = library_of(x["gain"]).tanh(x["gain"] * (x["features"] @ self.u) + state["h"] @ self.w)
        level = 0.5 * state["more"][0] + h.sum()
        return {"h": h, "more": (level, None)}, (h, {"level": level, "again": h, "input": x["gain"]})


class Conditioned(Plain):
    def __call__(self, state, x, *, context):
        h = library_of(x).tanh(x @ self.u + (state * context) @ self.w + context @ self.w)
        return h, h


class Attending(Plain):
    """Reads a matrix of context, with one row for each position."""

    def __call__(self, state, x, *, context):
        xp = library_of(x)
        scores = xp.exp(context @ state)
        h = xp.tanh(x @ self.u + (scores / scores.sum()) @ context @ self.w)
        return h, h


class FastWeights(Plain):
    """Its state is a matrix and an integer."""

    def initial_state(self):
        return jnp.zeros(self.w.shape), jnp.zeros((), jnp.int32)

    def __call__(self, state, x):
        xp, (memory, count) = library_of(x), state
        h = xp.tanh(x @ self.u)
        memory = 0.9 * memory + xp.outer(h, h @ self.w)
        return (memory, count + 1), memory @ h / (count + 1).astype(h.dtype)


class Sorting(Plain):
    """Sorts inside the recurrence, which the kernel cannot do."""

    def __call__(self, state, x):
        h = library_of(x).sort(library_of(x).tanh(x @ self.u + state @ self.w))
        return h, h


class Noisy(Plain):
    """Drops inputs anew at each step, and the same part of the state at every step."""

    def __call__(self, state, x, *, key, sequence_key):
        if key is not None:
            x = jnp.where(jax.random.bernoulli(key, 0.5, x.shape), 2 * x, 0)
            state = jnp.where(jax.random.bernoulli(sequence_key, 0.5, state.shape), 2 * state, 0)
        h = library_of(x).tanh(x @ self.u + state @ self.w)
        return h, h


class NormalisedLSTM(Plain):
    """Normalises its input and recurrent projections separately."""

    @classmethod
    def init(cls, key, input_size, hidden_size):
        u = jax.random.normal(key, (input_size + hidden_size, 4 * hidden_size))
        return cls(u[:input_size], u[input_size:])

    def initial_state(self):
        return jnp.full(len(self.w), 0.5), jnp.zeros(len(self.w))

    def __call__(self, state, x):
        xp, (h, c) = library_of(x), state

        def normalised(z):
            return (z - z.mean()) / xp.sqrt(z.var() + 1e-6)

        i, f, g, o = xp.split(normalised(x @ self.u) + normalised(h @ self.w), 4)
        c = c / (1 + xp.exp(-f)) + xp.tanh(g) / (1 + xp.exp(-i))
        h = xp.tanh(c) / (1 + xp.exp(-o))
        return (h, c), h


def with_learned_start(key, input_size, hidden_size):
    def step(params, state, x):
        return Leaky(params["u"], params["w"], params["rate"])(state, x)

    weights = Plain.init(key, input_size, hidden_size)
    params = {"u": weights.u, "w": weights.w, "start": jnp.zeros(hidden_size), "rate": 0.5}
    return jaxrnn.as_cell(step, params, lambda params: params["start"])


def cosine(x):
    """A function that does not take zero to zero, so padding shows unless it is masked."""
    return library_of(x).cos(x)
