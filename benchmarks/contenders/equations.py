"""The cells in plain JAX, for any number of batch axes. `projected` is `x @ input_weight + bias`."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.nn import sigmoid

from benchmarks.problems import state_count

Weights = dict[str, jax.Array]
State = tuple[jax.Array, ...]


def elman(weights: Weights, state: State, projected: jax.Array) -> State:
    return (jnp.tanh(projected + state[0] @ weights["state_weight"]),)


def gru(weights: Weights, state: State, projected: jax.Array) -> State:
    (h,) = state
    x_r, x_z, x_n = jnp.split(projected, 3, -1)
    h_r, h_z, h_n = jnp.split(h @ weights["state_weight"], 3, -1)
    z = sigmoid(x_z + h_z)
    return ((1 - z) * jnp.tanh(x_n + sigmoid(x_r + h_r) * (h_n + weights["candidate_bias"])) + z * h,)


def lstm(weights: Weights, state: State, projected: jax.Array) -> State:
    h, c = state
    i, f, g, o = jnp.split(projected + h @ weights["state_weight"], 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def mgu(weights: Weights, state: State, projected: jax.Array) -> State:
    (h,) = state
    x_f, x_n = jnp.split(projected, 2, -1)
    f = sigmoid(x_f + h @ weights["forget_weight"])
    return ((1 - f) * h + f * jnp.tanh(x_n + (f * h) @ weights["candidate_weight"]),)


def peephole_lstm(weights: Weights, state: State, projected: jax.Array) -> State:
    h, c = state
    i, f, g, o = jnp.split(projected + h @ weights["state_weight"], 4, -1)
    peep_i, peep_f, peep_o = jnp.split(weights["peephole"], 3)
    c = sigmoid(f + peep_f * c) * c + sigmoid(i + peep_i * c) * jnp.tanh(g)
    return sigmoid(o + peep_o * c) * jnp.tanh(c), c


def layer_norm_lstm(weights: Weights, state: State, projected: jax.Array) -> State:
    h, c = state
    i, f, g, o = jnp.split(_normalised(projected + h @ weights["state_weight"], weights["gate_gain"]), 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(_normalised(c, weights["memory_gain"])), c


def _normalised(x: jax.Array, gain: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-5) * gain


STEPS = {step.__name__: step for step in (elman, gru, lstm, mgu, peephole_lstm, layer_norm_lstm)}


def project(weights: Weights, xs: jax.Array) -> jax.Array:
    return xs @ weights["input_weight"] + weights["bias"]


def zero_state(cell: str, shape: tuple[int, ...], dtype: jax.typing.DTypeLike) -> State:
    return tuple(jnp.zeros(shape, dtype) for _ in range(state_count(cell)))
