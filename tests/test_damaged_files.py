"""No damage to a file or a set of weights gives other numbers, where the format can tell."""

import zlib

import jax
import numpy as np
import optax
import pytest
import safetensors
from flax import linen, traverse_util
from support import assert_close, normal, random_like

import jaxrnn


def with_a_changed_bit(whole, places):
    return (whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :] for place in places)


def test_a_changed_bit_anywhere_in_a_saved_file_is_refused_or_harmless(tmp_path):
    path, layer = tmp_path / "model", jaxrnn.Zoneout(jaxrnn.Elman(normal(2, 1), normal(1, 1)), 0.25)
    jaxrnn.save(path, layer)
    whole, messages = path.read_bytes(), []
    for content in with_a_changed_bit(whole, range(len(whole))):
        path.write_bytes(content)
        try:
            loaded = jaxrnn.load(path)
        except ValueError as error:
            messages.append(str(error))
        else:
            assert_close(loaded, layer, tolerance=0)
    assert "do not match its checksum" in messages[-1]


def test_the_checksum_is_the_one_that_the_manual_defines(tmp_path):
    jaxrnn.save(path := tmp_path / "model", jaxrnn.Linear(weight := normal(3, 2), bias := normal(2)))
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = b"bias float32 [2]" + bias.tobytes() + b"weight float32 [3, 2]" + weight.tobytes()
    assert int(metadata["checksum"], 16) == zlib.crc32(metadata["structure"].encode() + tensors)


@pytest.mark.parametrize("part", ["arrays", "notes"])
def test_a_changed_bit_in_a_checkpoint_is_refused(part, tmp_path):
    def fit(epochs):
        return jaxrnn.fit(normal(4096), loss, optimizer, [normal(1)], epochs=epochs, checkpoints=tmp_path)

    loss, optimizer = lambda weights, batch, key: weights.sum(), optax.sgd(0.5)
    fit(1)
    path = max((tmp_path / "step_1" / part).rglob("*"), key=lambda path: path.is_file() * path.stat().st_size)
    whole = path.read_bytes()
    place = whole.index(b'"step": 1') + 8 if part == "notes" else len(whole) // 2
    path.write_bytes(*with_a_changed_bit(whole, [place]))
    with pytest.raises(ValueError, match="is damaged"):
        fit(2)


def damaged(weights):
    """Each weight in turn missing, of another shape, of integers, and beside one that has no place."""
    for name, array in weights.items():
        yield {other: value for other, value in weights.items() if other != name}
        for changed in array[..., :-1], array[..., :1], array[None], array[..., :0], array.astype(np.int8):
            yield weights | {name: changed}
        yield weights | {f"{name}2": array}


def test_a_damaged_state_dict_is_refused():
    inputs = {"l0": 3, "l0_reverse": 3, "l1": 10, "l1_reverse": 10}
    weights = {
        f"{name}_{suffix}": normal(15, *columns)
        for suffix, size in inputs.items()
        for name, columns in {"weight_ih": [size], "weight_hh": [5], "bias_ih": [], "bias_hh": []}.items()
    }
    assert len(jaxrnn.from_torch(weights).layers) == 2
    for variant in damaged(weights):
        with pytest.raises((TypeError, ValueError), match=r"from_torch: .*(weight|bias)_[ih]h"):
            jaxrnn.from_torch(variant)


@pytest.mark.parametrize("kind", [linen.SimpleCell, linen.GRUCell, linen.LSTMCell, linen.OptimizedLSTMCell])
def test_damaged_linen_variables_are_refused(kind):
    cell, key = kind(5), jax.random.key(0)
    shapes = jax.eval_shape(lambda: cell.init(key, cell.initialize_carry(key, (3,)), normal(3)))
    weights = traverse_util.flatten_dict(random_like(shapes, np.random.default_rng(0)), sep="/")
    unbiased = next(name.replace("kernel", "bias") for name in weights if name.replace("kernel", "bias") not in weights)
    for variant in *damaged(weights), weights | {unbiased: normal(5)}:
        with pytest.raises((TypeError, ValueError), match=r"from_flax.*(kernel|bias)"):
            jaxrnn.from_flax(cell, traverse_util.unflatten_dict(variant, sep="/"))
