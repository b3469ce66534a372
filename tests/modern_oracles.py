"""The papers' equations for the later cells and the regularisers, registered with `oracles.step`."""

import jax
import numpy as np
from oracles import plus, sigmoid, step
from support import widened

import jaxrnn


def gates(cell, h, x):
    return plus(x @ cell.input_weight + h @ cell.state_weight, cell.bias).reshape(4, -1)


def standardised(x, epsilon):
    return (x - x.mean()) / np.sqrt(x.var() + epsilon)


@step.register
def _peephole_lstm(cell: jaxrnn.PeepholeLSTM, state, x, context):
    (i, f, g, o), peepholes = gates(cell, state.h, x), cell.peephole_weight.reshape(3, -1)
    c = sigmoid(f + peepholes[1] * state.c) * state.c + sigmoid(i + peepholes[0] * state.c) * np.tanh(g)
    h = sigmoid(o + peepholes[2] * c) * np.tanh(c)
    return jaxrnn.LSTMState(h, c), h


@step.register
def _projected_lstm(cell: jaxrnn.ProjectedLSTM, state, x, context):
    i, f, g, o = gates(cell, state.h, x)
    c = sigmoid(f) * state.c + sigmoid(i) * np.tanh(g)
    h = cell.projection_weight.T @ (sigmoid(o) * np.tanh(c))
    return jaxrnn.LSTMState(h, c), h


@step.register
def _layer_norm_lstm(cell: jaxrnn.LayerNormLSTM, state, x, context):
    from_input = cell.input_scale * standardised(x @ cell.input_weight, cell.epsilon)
    from_state = cell.state_scale * standardised(state.h @ cell.state_weight, cell.epsilon)
    i, f, g, o = plus(from_input + from_state, cell.bias).reshape(4, -1)
    c = sigmoid(f) * state.c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(plus(cell.memory_scale * standardised(c, cell.epsilon), cell.memory_bias))
    return jaxrnn.LSTMState(h, c), h


@step.register
def _indrnn(cell: jaxrnn.IndRNN, h, x, context):
    limit = cell.limit or np.inf
    h = np.maximum(plus(x @ cell.input_weight + np.clip(cell.state_weight, -limit, limit) * h, cell.bias), 0)
    return h, h


@step.register
def _min_gru(cell: jaxrnn.MinGRU, h, x, context):
    z, candidate = plus(x @ cell.input_weight, cell.bias).reshape(2, -1)
    h = (1 - sigmoid(z)) * h + sigmoid(z) * candidate
    return h, h


@step.register
def _min_lstm(cell: jaxrnn.MinLSTM, h, x, context):
    i, f, candidate = plus(x @ cell.input_weight, cell.bias).reshape(3, -1)
    h = (sigmoid(f) * h + sigmoid(i) * candidate) / (sigmoid(f) + sigmoid(i))
    return h, h


@step.register
def _lru(cell: jaxrnn.LRU, state, x, context):
    (b_real, b_imag), (c_real, c_imag) = np.split(cell.input_weight, 2, axis=1), np.split(cell.output_weight, 2)
    eigenvalues = np.exp(-np.exp(cell.log_decay) + 1j * np.exp(cell.log_phase))
    s = eigenvalues * (state.real + 1j * state.imag) + np.exp(cell.log_gain) * (x @ (b_real + 1j * b_imag))
    return type(state)(s.real, s.imag), plus((s @ (c_real + 1j * c_imag)).real + x @ cell.skip_weight, cell.bias)


@step.register
def _slstm(cell: jaxrnn.SLSTM, state, x, context):
    """Computes without the stabiliser, which only scales the state on its way in and out."""
    i, f, g, o = gates(cell, state.h, x)
    forget = np.exp(f) if cell.exponential_forget else sigmoid(f)
    c = forget * state.c * np.exp(state.m) + np.exp(i) * np.tanh(g)
    n = forget * state.n * np.exp(state.m) + np.exp(i)
    h, m = sigmoid(o) * c / n, np.maximum(np.log(forget) + np.where(state.n == 0, -np.inf, state.m), i)
    return type(state)(h, c / np.exp(m), n / np.exp(m), m), h


@step.register
def _layer_norm(layer: jaxrnn.LayerNorm, state, x, context):
    return (), plus(layer.scale * standardised(x, layer.epsilon), layer.bias)


@step.register
def _frozen(frozen: jaxrnn.Frozen, state, x, context):
    return step(widened(frozen.value), state, x, context)


@step.register
def _without_a_key(wrapper: jaxrnn.RecurrentDropout | jaxrnn.WeightDrop, state, x, context):
    return step(wrapper.cell, state, x, context)


@step.register
def _zoneout(wrapper: jaxrnn.Zoneout, state, x, context):
    """For a cell whose output is the first part of its state."""
    proposed, _ = step(wrapper.cell, state, x, context)
    rates = jax.tree.broadcast(wrapper.rate, state)
    state = jax.tree.map(lambda rate, old, new: rate * old + (1 - rate) * new, rates, state, proposed)
    return state, jax.tree.leaves(state)[0]
