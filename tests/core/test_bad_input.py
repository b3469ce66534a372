"""What is knowable while tracing is an error that names the argument; what is not becomes NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import user_cells
from support import BACKENDS, assert_close, drawn, normal, total

import jaxrnn

LSTM, XS = drawn(jaxrnn.LSTM.init, 3, 5), normal(2, 4, 3)
FLAGS = np.ones((2, 4), bool)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"xs": normal(2, 4, 6)}, ValueError, r"LSTM was built for inputs of shape \(3,\).*\(6,\).*input_size"),
        ({"xs": normal(3)}, ValueError, r"xs must be arrays with a time axis.*\(3,\)"),
        ({"xs": [1.0, 2.0, 3.0]}, ValueError, "a list of 3 values.*jnp.array"),
        ({"xs": [normal(4, 3), normal(2, 3)]}, ValueError, "agree on the batch and time axes.*Pad"),
        ({"xs": (XS, XS)}, TypeError, "LSTM takes one array"),
        ({"state": normal(2, 5)}, ValueError, r"state must be LSTMState.*\(2, 5\).*initial_state"),
        ({"state": jaxrnn.LSTMState(normal(5), normal(5))}, ValueError, r"state must be.*\(2, 5\).*but is.*\(5,\)"),
        ({"state": jaxrnn.LSTMState(normal(2, 5), normal(2, 6))}, ValueError, r"state must be.*but is.*\(2, 6\)"),
        ({"mask": FLAGS.T}, ValueError, r"mask must have.*\(2, 4\).*\(4, 2\).*time_major"),
        ({"mask": FLAGS[0]}, ValueError, r"mask must have.*\(2, 4\).*\(4,\)"),
        ({"mask": FLAGS[..., None]}, ValueError, r"mask must have.*\(2, 4, 1\)"),
        ({"mask": FLAGS * 0.5}, ValueError, "mask must hold only booleans.*0.5"),
        ({"resets": FLAGS[:, :3]}, ValueError, r"resets must have.*\(2, 4\).*\(2, 3\)"),
        ({"resets": FLAGS * 2}, ValueError, "resets must hold only booleans.*2"),
        ({"lengths": [5, 2]}, ValueError, r"lengths must be in 0\.\.4, but got 5 at \[0\]"),
        ({"lengths": [4, -1]}, ValueError, r"lengths must be in 0\.\.4, but got -1 at \[1\]"),
        ({"lengths": np.int64([2**32 + 1, 1])}, ValueError, r"lengths must be in 0\.\.4"),
        ({"lengths": [4, 4, 4, 4], "time_major": True}, ValueError, r"lengths must be in 0\.\.2.*time_major"),
        ({"lengths": [4.0, 2.0]}, TypeError, "lengths must be integers"),
        ({"lengths": FLAGS[:, 0]}, TypeError, "lengths must be integers.*mask"),
        ({"lengths": [1, 2, 3]}, ValueError, r"lengths must have the batch axes.*\(2,\).*\(3,\)"),
        ({"lengths": 3}, ValueError, r"lengths must have the batch axes.*\(2,\).*\(\)"),
        ({"context": {"memory": normal(3, 5)}}, ValueError, r"context\['memory'\] must lead with.*\(2,\).*\(3, 5\)"),
        ({"key": 0}, TypeError, "key must be one key"),
        ({"backend": "cudnn"}, ValueError, "backend must be one of.*'auto'.*'cudnn'"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
@pytest.mark.parametrize("run", [jaxrnn.scan, jaxrnn.explain], ids=["scan", "explain"])
def test_a_bad_argument(run, arguments, error, message):
    with pytest.raises(error, match=message):
        run(LSTM, **({"xs": XS} | arguments))


def test_a_concrete_bad_length_is_an_error_inside_jit_too():
    with pytest.raises(ValueError, match=r"lengths must be in 0\.\.4"):
        jax.jit(lambda xs: jaxrnn.scan(LSTM, xs, lengths=np.int32([5, 2])))(XS)


def test_a_concrete_bad_length_in_a_list_is_an_error_inside_jit_too():
    with pytest.raises(ValueError, match=r"lengths must be in 0\.\.4"):
        jax.jit(lambda xs: jaxrnn.scan(LSTM, xs, lengths=[5, 2]))(XS)


@pytest.mark.parametrize(
    "layer", [jaxrnn.LSTM, jnp.tanh, (LSTM, LSTM), None], ids=["class", "function", "tuple", "None"]
)
def test_something_that_is_no_layer(layer):
    with pytest.raises(TypeError, match=r"must be a jaxrnn\.Cell"):
        jaxrnn.scan(layer, XS)


class Unmarked(jaxrnn.Cell):
    size: object

    def initial_state(self):
        return jnp.zeros(self.size)

    def __call__(self, state, x):
        return state, x


@pytest.mark.parametrize("value", [3, "tanh", jnp.tanh], ids=["size", "string", "function"])
@pytest.mark.parametrize("run", [jaxrnn.scan, jaxrnn.step, jaxrnn.explain], ids=lambda f: f.__name__)
def test_a_field_not_marked_static(run, value):
    with pytest.raises(TypeError, match=r"layers\[1\]\.size.*jaxrnn\.static"):
        run(jaxrnn.Stack((LSTM, Unmarked(value))), XS)


def test_a_size_not_marked_static_under_jit():
    with pytest.raises(TypeError, match=r"size.*jaxrnn\.static"):
        jax.jit(jaxrnn.scan)(Unmarked(3), XS)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda _, h, x: (x, h), ValueError, r"given shape \(5,\) and returned shape \(3,\)"),
        (lambda _, h, x: (h.sum(), h), ValueError, r"given shape \(5,\) and returned shape \(\)"),
        (lambda _, h, x: ((h, h), h), ValueError, "must return a state like the one it is given"),
        (lambda _, h, x: h, TypeError, r"must return a pair \(new_state, output\)"),
        (lambda _, h, x: (h, h, h), TypeError, r"must return a pair \(new_state, output\)"),
    ],
    ids=["swapped", "broadcastable", "structure", "single", "triple"],
)
def test_a_cell_that_returns_the_wrong_thing(step, error, message):
    with pytest.raises(error, match=message):
        jaxrnn.scan(jaxrnn.as_cell(step, (), lambda _: jnp.zeros(5)), XS)


def test_a_cell_with_no_step():
    with pytest.raises(TypeError, match="Plain must define __call__"):
        jaxrnn.scan(drawn(user_cells.Plain.init, 3, 5), XS)


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        ({"features": XS, "gain": normal(2, 5)}, "must agree on the batch and time axes"),
        ({"features": XS}, "must have the structure of the input_rank"),
    ],
)
def test_input_leaves_that_do_not_fit_the_input_rank(xs, message):
    with pytest.raises(ValueError, match=message):
        jaxrnn.scan(drawn(user_cells.Nested.init, 3, 5), xs)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_traced_bad_length_turns_its_row_to_nan(backend):
    layer, xs = drawn(jaxrnn.Elman.init, 3, 5), normal(4, 4, 3)

    def loss(layer, lengths):
        results = jaxrnn.scan(layer, xs, lengths=lengths, backend=backend)
        return total(results), results

    gradients, results = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(layer, np.int32([5, -1, 2**31 - 1, 2])))
    assert all(np.isnan(leaf[:3]).all() for leaf in results)
    assert_close(tuple(leaf[3:] for leaf in results), oracles.scan(layer, xs[3:], lengths=np.int32([2])))
    assert np.isnan(gradients.state_weight).any()


@pytest.mark.parametrize("length", [-1, 5])
def test_a_traced_bad_length_reaches_a_masked_loss_and_encode(length):
    @jax.jit
    def run(lengths):
        _, ys = jaxrnn.scan(LSTM, XS, lengths=lengths)
        loss = jaxrnn.l2_loss(ys, np.zeros((2, 4, 5), np.float32), mask=jaxrnn.length_mask(lengths, 4))
        return loss, jaxrnn.encode(LSTM, XS, lengths=lengths)

    loss, vectors = run(np.int32([length, 2]))
    assert np.isnan(loss)
    assert np.isnan(vectors).tolist() == [[True] * 5, [False] * 5]
