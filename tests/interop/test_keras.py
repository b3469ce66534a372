"""Imports from Keras, judged by Keras itself."""

import os

import jax
import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn
from jaxrnn import interop

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.standard_promotion

ALL = {"return_sequences": True, "return_state": True}
LAYERS = {
    "simple": lambda: layers.SimpleRNN(5, **ALL),
    "gru": lambda: layers.GRU(5, **ALL),
    "gru-reset-before": lambda: layers.GRU(5, reset_after=False, **ALL),
    "gru-no-bias": lambda: layers.GRU(5, use_bias=False, **ALL),
    "lstm": lambda: layers.LSTM(5, **ALL),
    "both-ways": lambda: layers.Bidirectional(layers.LSTM(5, **ALL)),
    "two-kinds": lambda: layers.Bidirectional(
        layers.GRU(5, **ALL), backward_layer=layers.GRU(2, go_backwards=True, reset_after=False, **ALL)
    ),
    "stacked": lambda: layers.RNN([layers.LSTMCell(5), layers.GRUCell(2)], **ALL),
}
XS = normal(2, 4, 3)


def built(layer):
    layer.build(XS.shape)
    layer.set_weights([0.5 * normal(*weight.shape, seed=index) for index, weight in enumerate(layer.weights)])
    return layer


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_matches_from_a_given_state(name):
    source = built(LAYERS[name]())
    start = [jax.tree.map(lambda part: part[::-1], state) for state in source(XS)[1:]]
    expected, *final = source(XS, initial_state=start)

    layer = jaxrnn.from_keras(source)
    state, ys = jaxrnn.scan(layer, XS, state=interop.state_from_keras(layer, start))
    assert_close(ys, expected, 1e-5)
    converted = interop.state_to_keras(layer, state)
    assert_close(tuple(jax.tree.leaves(converted)), tuple(jax.tree.leaves(final)), 1e-5)
    assert_close(source(XS, initial_state=converted)[0], jaxrnn.scan(layer, XS, state=state)[1], 1e-5)


@pytest.mark.parametrize("merge_mode", ["sum", "ave", "mul", None])
def test_every_merge_matches_and_can_be_saved(merge_mode, tmp_path):
    source = built(layers.Bidirectional(layers.SimpleRNN(5), merge_mode=merge_mode))
    jaxrnn.save(tmp_path / "layer", jaxrnn.from_keras(source))
    assert_close(jaxrnn.encode(jaxrnn.load(tmp_path / "layer"), XS), source(XS), 1e-5)


@pytest.mark.parametrize("activation", interop.keras.ACTIVATIONS)
def test_every_activation_is_the_same_function_and_can_be_saved(activation, tmp_path):
    source = layers.SimpleRNNCell(5, activation=activation, kernel_initializer="ones", recurrent_initializer="ones")
    source.build((2, 3))
    jaxrnn.save(tmp_path / "cell", jaxrnn.from_keras(source))
    xs = np.linspace(-4, 4, 9, dtype=np.float32)
    assert_close(jaxrnn.load(tmp_path / "cell").activation(xs), source.activation(xs), 1e-6)


def test_dropout_is_left_behind_with_a_warning():
    source = built(layers.GRU(5, dropout=0.1, recurrent_dropout=0.2))
    with pytest.warns(UserWarning, match=r"dropout=0\.1 and recurrent_dropout=0\.2"):
        layer = jaxrnn.from_keras(source)
    assert_close(jaxrnn.encode(layer, XS), source(XS), 1e-5)


class OwnCell(layers.GRUCell):
    def call(self, inputs, states, training=False):
        return super().call(2 * inputs, states, training)


def tanh(x):
    return x


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: built(layers.LSTM(5, recurrent_activation="hard_sigmoid")), "recurrent_activation=hard_sigmoid"),
        (lambda: built(layers.GRU(5, activation="relu")), "activation=relu"),
        (lambda: built(layers.SimpleRNN(5, activation=tanh)), "Keras's own"),
        (lambda: built(layers.GRU(5, go_backwards=True)), "go_backwards=True"),
        (
            lambda: built(layers.Bidirectional(layers.GRU(5, go_backwards=True), backward_layer=layers.GRU(5))),
            "go_backwards",
        ),
        (lambda: built(layers.RNN(OwnCell(5))), "OwnCell"),
        (lambda: layers.LSTM(5), "no weights yet"),
        (lambda: layers.ConvLSTM1D(2, 3), "ConvLSTM1D"),
        (lambda: keras.Sequential([layers.LSTM(5)]), "get_layer"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxrnn.from_keras(make())
