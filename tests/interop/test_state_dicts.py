"""Torch's layout and the states of all libraries, which need none of the libraries."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from support import assert_close, drawn, normal

import jaxrnn
from jaxrnn import interop


def state_dict(gates, **changes):
    shapes = {"weight_ih_l0": (gates * 5, 3), "weight_hh_l0": (gates * 5, 5)}
    shapes |= {"bias_ih_l0": (gates * 5,), "bias_hh_l0": (gates * 5,)} | changes
    return {name: normal(*shape) for name, shape in shapes.items() if shape is not None}


@pytest.mark.parametrize(
    ("input_bias", "state_bias", "expected"), [([0, 2, 1], [0, 0, 0], 0.090784), ([0, 0, 0], [0, 0, 2], 0.380797)]
)
def test_a_grus_gates_and_its_candidate_bias_land_in_their_places(input_bias, state_bias, expected):
    weights = {"weight_ih": np.zeros((3, 1)), "weight_hh": np.zeros((3, 1))}
    weights |= {"bias_ih": np.array(input_bias, float), "bias_hh": np.array(state_bias, float)}
    assert_close(jaxrnn.step(jaxrnn.from_torch(weights), np.ones(1, np.float32))[1], [expected], 1e-6)
    assert weights["bias_hh"].tolist() == state_bias


def test_a_plain_rnn_needs_its_nonlinearity_stated():
    with pytest.raises(ValueError, match="does not tell tanh from ReLU"):
        jaxrnn.from_torch(state_dict(1))
    assert jaxrnn.from_torch(state_dict(1), nonlinearity="relu").activation is jax.nn.relu
    with pytest.raises(ValueError, match="but is 'gelu'"):
        jaxrnn.from_torch(state_dict(1), nonlinearity="gelu")
    with pytest.raises(ValueError, match="only for a plain RNN"):
        jaxrnn.from_torch(state_dict(4), nonlinearity="relu")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight_ih_l2": (20, 5)}, "no place for 'weight_ih_l2'"),
        ({"weight_hh_l0_reverse": (20, 5)}, "no place for 'weight_hh_l0_reverse'"),
        ({"norm.weight": (20,)}, "no place for 'norm.weight'"),
        ({"weight_hh_l0": None, "weight_hh_l0_raw": (20, 5)}, "'weight_hh_l0_raw' is from"),
        ({"weight_hh_l0": None}, "'weight_hh_l0' is missing"),
        ({"bias_hh_l0": None}, "'bias_hh_l0' is missing"),
        ({"weight_ih_l1": (20, 3)}, r"'weight_ih_l1' must have shape \(20, 5\)"),
        ({"weight_ih_l0": (3, 20)}, "'weight_ih_l0' must have shape"),
        ({"weight_hh_l0": (10, 5)}, r"'weight_hh_l0' has shape \(10, 5\)"),
        ({"weight_hh_l0": (20,)}, "rank 2"),
    ],
)
def test_a_state_dict_that_does_not_add_up_is_refused_by_name(changes, words):
    with pytest.raises(ValueError, match=words):
        jaxrnn.from_torch(state_dict(4, **changes))


def test_quantised_weights_and_paths_are_refused():
    with pytest.raises(TypeError, match="int8"):
        jaxrnn.from_torch({name: array.astype(np.int8) for name, array in state_dict(4).items()})
    with pytest.raises(TypeError, match="weights_only=True"):
        jaxrnn.from_torch("model.pt")


@pytest.mark.parametrize(
    ("convert", "words"),
    [
        (lambda layer: interop.state_from_torch(layer, normal(1, 2, 5)), "2 arrays"),
        (lambda layer: interop.state_from_torch(layer, (normal(2, 5), normal(2, 5))), "Check cell="),
        (lambda layer: interop.state_from_onnx(layer, (normal(2, 1, 5), normal(2, 1, 5))), "layout="),
        (lambda layer: interop.state_from_onnx(layer, (normal(1, 2, 5),) * 2, layout=2), "0 or 1"),
        (lambda layer: interop.state_from_keras(layer, [normal(2, 5), normal(3, 5)]), "same batch axes"),
        (lambda layer: interop.state_from_flax(layer, (normal(2, 4), normal(2, 4))), r"shapes \[\(5,\), \(5,\)\]"),
        (lambda layer: interop.state_to_flax(layer, (normal(2, 5), normal(2, 5))), "a jaxrnn state"),
        (lambda layer: interop.state_to_onnx(layer, None), "a jaxrnn state"),
        (lambda layer: interop.state_from_flax(normal(2, 5), layer), "first argument"),
    ],
)
def test_a_state_that_does_not_fit_the_layer_is_refused(convert, words):
    with pytest.raises((TypeError, ValueError), match=words):
        convert(drawn(jaxrnn.LSTM.init, 3, 5))


def test_no_other_library_is_imported_until_it_is_needed():
    program = """
import sys, numpy as np, jaxrnn
jaxrnn.from_torch({"weight_ih": np.ones((3, 2)), "weight_hh": np.ones((3, 1))})
jaxrnn.from_keras, jaxrnn.from_flax, jaxrnn.from_onnx, jaxrnn.load
print(sorted({"torch", "keras", "onnx", "flax.nnx", "equinox"} & sys.modules.keys()))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True).stdout == "[]\n"
    )
