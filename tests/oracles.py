"""What every layer should compute, as plain NumPy loops in float64. Nothing here calls the library's core.

To add a layer, register its equations with `step`. A cell that is not registered is called as it is
written, which suits those of `user_cells` because they run on NumPy arrays too.
"""

import functools

import jax
import numpy as np
from support import widened

import jaxrnn


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def plus(x, bias):
    return x if bias is None else x + bias


@functools.singledispatch
def step(layer, state, x, context):
    """One step of one example: `(new_state, output)`."""
    returned = jaxrnn.call(layer, state, x, key=None, sequence_key=None, context=context)
    uses_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(returned))
    assert not uses_jax, f"register the equations of {type(layer).__name__} with oracles.step"
    return returned


@step.register
def _elman(cell: jaxrnn.Elman, h, x, context):
    activation = {jax.numpy.tanh: np.tanh, jax.nn.relu: lambda z: np.maximum(z, 0)}[cell.activation]
    h = activation(plus(x @ cell.input_weight + h @ cell.state_weight, cell.bias))
    return h, h


@step.register
def _lstm(cell: jaxrnn.LSTM, state, x, context):
    i, f, g, o = plus(x @ cell.input_weight + state.h @ cell.state_weight, cell.bias).reshape(4, -1)
    c = sigmoid(f) * state.c + sigmoid(i) * np.tanh(g)
    h = sigmoid(o) * np.tanh(c)
    return jaxrnn.LSTMState(h, c), h


@step.register
def _gru(cell: jaxrnn.GRU, h, x, context):
    x_r, x_z, x_n = plus(x @ cell.input_weight, cell.bias).reshape(3, -1)
    w_r, w_z, w_n = np.split(cell.state_weight, 3, axis=1)
    r, z = sigmoid(x_r + h @ w_r), sigmoid(x_z + h @ w_z)
    n = np.tanh(x_n + (r * plus(h @ w_n, cell.candidate_bias) if cell.reset_after else (r * h) @ w_n))
    h = (1 - z) * n + z * h
    return h, h


@step.register
def _linear(layer: jaxrnn.Linear, state, x, context):
    return (), plus(x @ layer.weight, layer.bias)


@step.register
def _embedding(layer: jaxrnn.Embedding, state, x, context):
    return (), layer.table[x]


@step.register
def _dropout(layer: jaxrnn.Dropout, state, x, context):
    return (), x


@step.register
def _stack(stack: jaxrnn.Stack, states, x, context):
    new_states = []
    for layer, state in zip(stack.layers, states, strict=True):
        state, x = step(layer, state, x, context)
        new_states.append(state)
    return tuple(new_states), x


@step.register
def _residual(wrapper: jaxrnn.Residual, state, x, context):
    state, y = step(wrapper.layer, state, x, context)
    return state, x + y


@step.register
def _with_state(wrapper: jaxrnn.WithState, state, x, context):
    state, y = step(wrapper.cell, state, x, context)
    return state, (y, state)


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


@step.register
def _window(window: jaxrnn.Window, state, x, context):
    latest = np.vstack([state.reshape(window.size, -1), x])[1:].ravel()
    return latest, latest


@step.register
def _tied(model: jaxrnn.Tied, states, x, context):
    state, y = step(model.body, states[1], model.embedding.table[x], context)
    return ((), state, ()), plus(model.embedding.table @ y, model.bias)


MERGES = {"concat": lambda a, b: np.concatenate([a, b], -1), "sum": np.add, "mean": lambda a, b: (a + b) / 2}


def parts(layer):
    """`layer` and every layer inside it."""
    inside = jax.tree.leaves(layer, is_leaf=lambda node: isinstance(node, jaxrnn.Cell) and node is not layer)
    return [layer, *(part for node in inside if isinstance(node, jaxrnn.Cell) for part in parts(node))]


def has_two_directions(layer):
    return any(isinstance(part, jaxrnn.Bidirectional) for part in parts(layer))


def pieces(length, mask, resets, reverse):
    """The one rule for one row: the steps of each piece, all in the order in which they are read."""
    cuts = [t for t in range(length) if resets[t] and not (reverse and t == 0)]
    kept = [[t for t in piece if mask[t]] for piece in np.split(np.arange(length), cuts)]
    return [piece[::-1] for piece in kept[::-1]] if reverse else kept


def scan(layer, xs, *, state=None, lengths=None, mask=None, resets=None, context=None, reverse=False):
    """`jaxrnn.scan` for arrays that lead with [batch, time]."""
    layer, xs, state, context = widened((layer, xs, state, context))
    batch, steps = jax.tree.leaves(xs)[0].shape[:2]
    lengths = np.full(batch, steps) if lengths is None else lengths
    mask = np.ones((batch, steps), bool) if mask is None else mask
    resets = np.zeros((batch, steps), bool) if resets is None else resets

    def run(layer, state, xs, reverse):
        if isinstance(layer, jaxrnn.Bidirectional):
            forward, ahead = run(layer.forward, state[0], xs, reverse)
            backward, behind = run(layer.backward, state[1], xs, not reverse)
            merged = layer.merge(ahead, behind) if callable(layer.merge) else MERGES[layer.merge](ahead, behind)
            return (forward, backward), zero_where_unread(merged)
        if has_two_directions(layer) and isinstance(layer, jaxrnn.Residual):
            state, ys = run(layer.layer, state, xs, reverse)
            return state, zero_where_unread(xs + ys)
        if has_two_directions(layer):
            finals = []
            for part, start in zip(layer.layers, state, strict=True):
                final, xs = run(part, start, xs, reverse)
                finals.append(final)
            return tuple(finals), xs
        rows = [pieces(*flags, reverse) for flags in zip(lengths, mask, resets, strict=True)]
        return _run_pieces(layer, state, xs, context, rows)

    def zero_where_unread(ys):
        return np.where((mask & (np.arange(steps) < lengths[:, None]))[..., None], ys, 0)

    return run(layer, _stacked([_start(layer)] * batch) if state is None else state, xs, reverse)


def _run_pieces(layer, states, xs, contexts, rows):
    start, steps = _start(layer), jax.tree.leaves(xs)[0].shape[1]
    _, like = step(layer, start, jax.tree.map(lambda x: np.ones(x.shape[2:], x.dtype), xs), _at(contexts, 0))
    finals, outputs = [], []
    for row, row_pieces in enumerate(rows):
        ys = [jax.tree.map(np.zeros_like, like)] * steps
        for number, piece in enumerate(row_pieces):
            state = start if number else _at(states, row)
            for t in piece:
                state, ys[t] = step(layer, state, _at(xs, row, t), _at(contexts, row))
        finals.append(state)
        outputs.append(_stacked(ys))
    return _stacked(finals), _stacked(outputs)


def _start(layer):
    return widened(layer.initial_state())


def _at(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def slope(function, point, direction, distance=1e-6):
    """The derivative of `function` at the array `point` along `direction`, by central differences."""
    return (function(point + distance * direction) - function(point - distance * direction)) / (2 * distance)
