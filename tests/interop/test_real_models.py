"""Published weights, read from the `weights` folder of the folder that JAXRNN_DATA names.

`g2p_en_checkpoint20.npz` is `checkpoint20.npz` of the package g2p_en 2.1.0, by Kyubyong Park and Jongseok Kim.
`silero_vad_16k.safetensors` is from the package silero-vad 6.3, by the Silero Team.
"""

import os
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from support import assert_close, normal

import jaxrnn


@pytest.fixture
def folder():
    if not os.environ.get("JAXRNN_DATA"):
        pytest.skip("JAXRNN_DATA is not set")
    return Path(os.environ["JAXRNN_DATA"]) / "weights"


def test_g2p_spells_out_its_reference_phonemes(folder):
    with np.load(folder / "g2p_en_checkpoint20.npz") as file:
        arrays = {name.replace("_w_", "_weight_").replace("_b_", "_bias_"): file[name] for name in file}
    encoder = jaxrnn.Stack((jaxrnn.Embedding(arrays.pop("enc_emb")), jaxrnn.from_torch(arrays, "enc_")))
    head = jaxrnn.Linear(arrays["fc_w"].T, arrays["fc_b"])
    decoder = jaxrnn.Stack((jaxrnn.Embedding(arrays.pop("dec_emb")), jaxrnn.from_torch(arrays, "dec_"), head))

    letters = np.array([ord(letter) - ord("a") + 3 for letter in "activationist"] + [2], np.int32)
    summary = jaxrnn.encode(encoder, letters)
    assert_close(summary[:4], [0.99965, -0.86089, 0.98310, -0.68670], 1e-5)

    state, ids = ((), summary, ()), [2]
    while ids[-1] != 3 and len(ids) < 20:
        state, logits = jaxrnn.step(decoder, np.int32(ids[-1]), state=state)
        ids.append(int(np.argmax(logits)))
    assert ids == [2, 9, 45, 60, 38, 69, 33, 59, 10, 48, 38, 58, 60, 3]


def test_the_silero_cell_matches_torch_step_by_step(folder):
    torch = pytest.importorskip("torch")
    arrays = safetensors.numpy.load_file(folder / "silero_vad_16k.safetensors")
    layer, module = jaxrnn.from_torch(arrays, "lstm_cell."), torch.nn.LSTMCell(128, 128).requires_grad_(False)
    module.load_state_dict({name: torch.tensor(arrays[f"lstm_cell.{name}"]) for name in module.state_dict()})

    state = expected = None
    for x in np.maximum(normal(100, 2, 128), 0):  # the cell follows a ReLU
        state, _ = jaxrnn.step(layer, x, state=state)
        expected = module(torch.tensor(x), expected)
        assert_close(tuple(state), jax.tree.map(torch.Tensor.numpy, expected), 1e-5)
