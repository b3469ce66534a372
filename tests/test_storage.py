"""`save` and `load`: exact round trips, templates, atomic writes, and files that must be refused."""

import collections
import dataclasses
import enum
import json
import os
import sys
from pathlib import Path

import catalog
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import drawn, normal

import jaxrnn
from jaxrnn import GRU, LSTM, Bidirectional, Dropout, Elman, Frozen, Linear, Stack
from jaxrnn.storage import arrays, files, names, parts

VERSION_1 = Path(__file__).parent / "files" / "version_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tree.safetensors"


@pytest.fixture
def round_trip(path):
    def run(tree, like=None):
        jaxrnn.save(path, tree)
        return jaxrnn.load(path, like)

    return run


def assert_identical(actual, expected):
    """The same classes, static values, array types and bits."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, jax.Array):
            assert jax.typeof(got) == jax.typeof(wanted)
            if jnp.issubdtype(wanted.dtype, jax.dtypes.prng_key):
                got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        if hasattr(wanted, "dtype"):
            assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
        else:
            assert repr(got) == repr(wanted)


def version_1_tree():
    """What the file in `files` holds. Neither may change: a new layer or version gets a file of its own."""

    def counted(*shapes):
        return [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + n for n, shape in enumerate(shapes)]

    elman, gru = Elman(*counted((2, 1), (1, 1), 1), jax.nn.relu), GRU(*counted((2, 3), (1, 3), 3, 1))
    lstm, linear = ((2, 4), (1, 4), 4), Linear(*counted((1, 1), 1))
    states = {name: names.CLASSES[name] for name in ("LSTMState", "LRUState", "SLSTMState")}
    return {
        "cells": [
            LSTM(*counted(*lstm)),
            GRU(*counted((2, 3), (1, 3)), reset_after=False),
            jaxrnn.PeepholeLSTM(*counted(*lstm, 3)),
            jaxrnn.ProjectedLSTM(*counted(*lstm, (1, 1))),
            jaxrnn.LayerNormLSTM(*counted(*lstm, 4, 4, 1, 1), epsilon=0.5),
            jaxrnn.IndRNN(*counted((2, 1), 1, 1), limit=2.0),
            jaxrnn.MinGRU(*counted((2, 2), 2)),
            jaxrnn.MinLSTM(*counted((2, 3), 3)),
            jaxrnn.LRU(*counted((2, 2), (2, 1), (2, 1), 1, 1, 1, 1)),
            jaxrnn.SLSTM(*counted(*lstm), exponential_forget=True),
        ],
        "model": Stack((jnp.tanh, Bidirectional(elman, gru, "mean"), Dropout(0.25), jaxrnn.Residual(linear)), 1),
        "wrappers": (
            jaxrnn.WithState(jaxrnn.RecurrentDropout(elman, 0.5)),
            jaxrnn.Zoneout(jaxrnn.WeightDrop(elman, 0.25), 0.125),
            jaxrnn.Tied(jaxrnn.Embedding(*counted((3, 1))), Frozen(linear), *counted(3)),
            Stack((jaxrnn.Window(2, 1), jaxrnn.LayerNorm(*counted(2, 2)))),
            jaxrnn.as_layer(jnp.multiply, *counted(2)),
        ),
        "states": [state(*counted(*[1] * len(state._fields))) for state in states.values()],
        "arrays": [jnp.array([1.5], jnp.bfloat16), jnp.asarray(2.0), np.int64(3), np.array([4j]), jax.random.key(5)],
        "values": collections.OrderedDict({1: None, ("a", 2): [True, "é", 0.1, float("inf"), 1j]}),
    }


def test_a_version_1_file_opens_with_and_without_a_template():
    assert_identical(jaxrnn.load(VERSION_1), version_1_tree())
    assert_identical(jaxrnn.load(VERSION_1, like=version_1_tree()), version_1_tree())


def test_every_exported_layer_is_on_the_loaders_list():
    exported = [getattr(jaxrnn, name) for name in {*jaxrnn.__all__, *dir(jaxrnn)}]
    layers = {value for value in exported if isinstance(value, type) and issubclass(value, jaxrnn.Cell)}
    assert layers - set(names.CLASSES.values()) == {jaxrnn.Cell}


@pytest.mark.parametrize("entry", catalog.ENTRIES, ids=catalog.name_of)
def test_every_layer_and_its_state_come_back(entry, path):
    state = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), jax.eval_shape(entry.layer.initial_state))
    jaxrnn.save(path, tree := (entry.layer, state))
    assert_identical(jaxrnn.load(path, like=jax.tree.map(np.zeros_like, tree)), tree)
    if type(entry.layer).__module__.startswith("jaxrnn.cells"):
        assert_identical(jaxrnn.load(path), tree)


def test_every_listed_function_loads_without_a_template(round_trip):
    assert round_trip(names.FUNCTIONS) == names.FUNCTIONS


@pytest.mark.parametrize("dtype", [*arrays.NATIVE_TYPES, *arrays.BYTE_TYPES])
def test_every_type_and_memory_layout_comes_back_bit_for_bit(dtype, round_trip):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers({"bool": 2, "int4": 16, "uint4": 16}.get(dtype, 256), size=(3, 4 * size))
    array = bits.astype(np.uint8).view(dtype)
    tree = [array, array.T, array[::2, ::-1], array[:0], array[0, 0, ...], array[0, 0]]
    assert_identical(round_trip(tree), tree)


def test_jax_arrays_keys_and_weak_types_come_back(round_trip):
    tree = [jnp.array([np.nan, -0.0], jnp.bfloat16), jnp.asarray(0.5), jnp.full(2, 3), jax.random.key(1, impl="rbg")]
    assert_identical(round_trip(tree), tree)
    assert round_trip(np.array([1, 2], ">i4")).tolist() == [1, 2]


def test_64_bits_are_never_cut_to_32(path):
    with jax.enable_x64():
        jaxrnn.save(path, value := jnp.array([0.1], jnp.float64))
        assert_identical(jaxrnn.load(path), value)
    assert_identical(jaxrnn.load(path), np.array([0.1]))


def test_paths_that_collide_keep_their_own_arrays(round_trip):
    tree = {"a.b": normal(1), "a": {"b": normal(2)}, "__metadata__": normal(3), "": normal(4), "\ud800": normal(5)}
    loaded = round_trip(tree)
    assert_identical(loaded, tree)
    assert list(loaded) == list(tree)


def test_other_tools_read_the_weights_by_their_paths(path):
    jaxrnn.save(path, {"model": Stack((Linear(normal(3, 2)),))})
    assert_identical(safetensors.numpy.load_file(path), {"model.layers.0.weight": normal(3, 2)})


class Reservoir(jaxrnn.Cell):
    readout: jax.Array
    fixed: Frozen
    scale: Frozen = jaxrnn.static()
    rate: float = jaxrnn.static(default=0.5)
    squash: object = jaxrnn.static(default=lambda x: x)


def reservoir(seed=0, **changes):
    fields = {
        "readout": normal(3, seed=seed),
        "fixed": Frozen(normal(3, 3, seed=seed)),
        "scale": Frozen(normal(2, seed=seed)),
    }
    return Reservoir(**fields | changes)


def test_a_users_class_needs_a_template_and_gets_its_frozen_arrays_from_the_file(path):
    jaxrnn.save(path, {"model": reservoir()})
    with pytest.raises(ValueError, match=r"model is Reservoir, .* like="):
        jaxrnn.load(path)
    template = reservoir(seed=1)
    assert_identical(jaxrnn.load(path, like={"model": template}), {"model": reservoir()})
    assert_identical(template, reservoir(seed=1))


def test_a_users_function_needs_a_template_even_under_a_listed_name(path):
    def relu(x):
        return x

    jaxrnn.save(path, model := Stack((Linear(normal(3, 2)), relu)))
    with pytest.raises(ValueError, match=r"layers\.1\.function is relu, .* like="):
        jaxrnn.load(path)
    assert_identical(jaxrnn.load(path, like=model), model)


def test_a_training_state_loads_into_shapes_and_starting_counts(round_trip):
    layer = jax.tree.map(jnp.asarray, drawn(LSTM.init, 3, 2))
    tree = {"model": layer, "optimiser": optax.adam(0.1).init(layer), "step": jnp.int32(7), "epoch": 2, "run": "b"}
    shapes = jax.eval_shape(lambda: {name: tree[name] for name in ("model", "optimiser")})
    assert_identical(round_trip(tree, shapes | {"step": 0, "epoch": 0, "run": ""}), tree)


def test_arrays_are_placed_like_the_templates(round_trip):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[:2]), "rows"), PartitionSpec("rows"))
    tree = jax.device_put([normal(4, 3), normal(2), jax.random.split(jax.random.key(0))], sharding)
    loaded = round_trip(tree, [jax.ShapeDtypeStruct((4, 3), np.float32, sharding=sharding), *tree[1:]])
    assert_identical(loaded, tree)
    assert all(leaf.sharding.is_equivalent_to(sharding, leaf.ndim) for leaf in loaded)


def test_a_class_may_gain_a_setting_after_the_file_is_written(round_trip):
    old = dataclasses.make_dataclass("Reservoir", ["readout", "fixed"])
    jax.tree_util.register_dataclass(old)
    loaded = round_trip(old(normal(3), Frozen(normal(3, 3))), reservoir(seed=1, scale=None, rate=0.25))
    assert_identical(loaded, reservoir(scale=None, rate=0.25))


def test_a_class_may_gain_an_optional_weight_after_the_file_is_written(path):
    path.write_bytes(forged({"type": "Linear", "fields": {"weight": ARRAY}}, ("F32", [1, 1], 4)))
    for like in None, Linear(normal(1, 1)):
        assert_identical(jaxrnn.load(path, like), Linear(jnp.zeros((1, 1))))


Mode = enum.Enum("Mode", "A B")


@pytest.mark.parametrize(
    ("saved", "like", "words"),
    [
        (
            Linear(normal(3, 2)),
            Linear(normal(2, 3)),
            r"at weight the file has float32\[3, 2\], but like= has float32\[2, 3\]",
        ),
        (normal(2), np.zeros(2, np.float16), "float16"),
        (Linear(normal(3, 2)), Linear(normal(3, 2), normal(2)), "at bias the file has None"),
        (Linear(normal(3, 2), normal(2)), Linear(normal(3, 2)), "like= has None"),
        (LSTM(normal(1), normal(1)), GRU(normal(1), normal(1)), "a LSTM, but like= has a GRU"),
        (GRU(normal(1), normal(1)), GRU(normal(1), normal(1), reset_after=False), "at reset_after"),
        (
            Elman(normal(1), normal(1)),
            Elman(normal(1), normal(1), None, jax.nn.relu),
            "tanh, but like= has the function relu",
        ),
        (Elman(normal(1), normal(1), None, lambda x: x), Elman(normal(1), normal(1)), "your own <lambda>"),
        (Stack([Dropout(0.5)]), Stack([Dropout(0.5)] * 2), "length 1, but like= has one of length 2"),
        ({"a": 1}, {"a": 1, "b": 2}, "at b the file has nothing"),
        ({"a": 1, "b": 2}, {"a": 1}, "at b the file has a value"),
        (reservoir(), reservoir(rate=0.25), r"at rate the file has 0\.5, but like= has 0\.25"),
        (reservoir(rate=Mode.A), reservoir(rate=Mode.B), r"Mode\.A, but like= has .*Mode\.B"),
        (reservoir(), reservoir(fixed=Frozen(normal(2))), r"at fixed\.value"),
        (optax.TraceState(1), collections.namedtuple("Other", "trace")(1), "a TraceState, but like= has a Other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_template_that_differs_is_refused_with_the_place(saved, like, words, round_trip):
    with pytest.raises(ValueError, match=words):
        round_trip(saved, like)


def nested(depth):
    return 0 if depth == 0 else [nested(depth - 1)]


def test_the_deepest_tree_that_saves_also_loads(round_trip):
    assert round_trip(nested(parts.MAX_DEPTH)) == nested(parts.MAX_DEPTH)


class Holder:
    weight = normal(2)

    def __call__(self): ...


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {"a": [Holder()]}, r"a\.0: a Holder"),
        (lambda: np.array(["text"]), "<U4"),
        (lambda: np.array([None]), "object"),
        (lambda: np.ma.masked_invalid([np.nan]), "masked"),
        (lambda: jax.eval_shape(lambda: normal(2)), "ShapeDtypeStruct"),
        (lambda: nested(parts.MAX_DEPTH + 1), "nested more than 64"),
        (lambda: "x" * files.MAX_HEADER_BYTES, "bytes allowed"),
    ],
)
def test_a_tree_that_cannot_be_saved_leaves_the_old_file(make, words, path):
    jaxrnn.save(path, "old")
    with pytest.raises((TypeError, ValueError), match=words):
        jaxrnn.save(path, make())
    assert jaxrnn.load(path) == "old"


def test_a_failed_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    jaxrnn.save(path, "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        jaxrnn.save(path, "new")
    assert jaxrnn.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_again_keeps_links_and_permissions(path):
    jaxrnn.save(path, "old")
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    jaxrnn.save(link, "new")
    assert (jaxrnn.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == ("new", True, 0o640)


def test_mistaken_calls_say_what_is_wrong(path):
    with pytest.raises(TypeError, match=r"save\(path, tree\)"):
        jaxrnn.save(Dropout(0.5), path)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda x: jaxrnn.save(path, x), 1.0)
    with pytest.raises(FileNotFoundError, match="folder"):
        jaxrnn.save(path / "inside", 1)
    with pytest.raises(FileExistsError, match="not a file"):
        jaxrnn.save(path.parent, 1)
    with pytest.raises(FileNotFoundError):
        jaxrnn.load(path)


def test_a_file_cut_anywhere_is_refused(path):
    jaxrnn.save(path, Linear(normal(3, 2)))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|not a safetensors file"):
            jaxrnn.load(path)


def forged(structure, tensor=("F32", [1], 4), **metadata):
    """A file written without the library, with one tensor "t" or none."""
    text = structure if isinstance(structure, str) else json.dumps(structure)
    header = {"__metadata__": {"format": "jaxrnn", "version": "1", "structure": text} | metadata}
    if tensor:
        header["t"] = {"dtype": tensor[0], "shape": tensor[1], "data_offsets": [0, tensor[2]]}
    data = json.dumps(header).encode()
    return len(data).to_bytes(8, "little") + data + bytes(tensor[2] if tensor else 0)


ARRAY = {"type": "array", "tensor": "t", "kind": "jax"}


def test_the_manual_lists_every_name_that_a_file_may_use():
    page = (Path(__file__).parents[1] / "docs" / "saving.md").read_text(encoding="utf-8")
    assert [name for name in (*parts.BUILDERS, *names.FUNCTIONS, *arrays.BYTE_TYPES) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\x03\x04" + bytes(40), "not a safetensors file"),
        (safetensors.numpy.save({"weight": normal(2)}), "from_torch"),
        ((2**60).to_bytes(8, "little") + b"{}", "the limit is"),
        (forged(ARRAY, version="2"), "version 2 is newer"),
        (forged(ARRAY, version="one"), "version is 'one'"),
        (forged("{"), "not JSON"),
        (forged("[" * 500_000), "nested too deeply"),
        (forged('{"type":"list","items":[' * 70 + "]}" * 70), "nested more than 64"),
        (forged(ARRAY, ("F32", [2**30, 2**30], 4)), "truncated or damaged"),
        (forged(ARRAY, ("F32", [0, 2**62, 2**62], 0)), "damaged"),
        (forged(ARRAY, ("F8_E4M3", [1], 1)), "F8_E4M3"),
        (forged(ARRAY | {"dtype": "object"}, ("U8", [8], 8)), "cannot be read as 'object'"),
        (forged(ARRAY | {"kind": "key", "generator": "threefry2x32"}), "damaged"),
        (forged(ARRAY, None), "'t' is missing"),
        (forged({"type": "list", "items": [ARRAY, ARRAY]}), "used twice"),
        (forged(1), "'t' has no place"),
        (forged({"type": "this.Zen", "fields": {}}), r"'this\.Zen', which is not on this release's list"),
        (forged({"type": "function", "name": "this.s"}), r"'this\.s', which is not on this release's list"),
        (forged({"type": "Dropout", "fields": {"rate": 7}}), "Dropout at the root cannot be built"),
        (forged({"type": "Linear", "fields": {"weight": ARRAY, "novelty": 1}}), "newer release.*novelty"),
        (forged({"type": "dict", "items": [[{}, 1]]}), "not pairs"),
        (forged([1]), "'type' is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_newer_or_damaged_file_is_refused(content, words, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"Cannot load .*{path.name}: .*{words}"):
        jaxrnn.load(path)
    assert "this" not in sys.modules


def test_no_change_to_one_node_raises_anything_but_a_value_error(path):
    def changed(node):
        yield from (None, -1, "x", [], {}, ARRAY, {"type": "function", "name": "tanh"})
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            for child in changed(node[key]):
                yield node | {key: child} if isinstance(node, dict) else [*node[:key], child, *node[key + 1 :]]

    tree = {"t": normal(1), "m": Stack((Bidirectional(Dropout(0.5), Frozen(1.0)), jnp.tanh, jaxrnn.Window(1, 1)))}
    jaxrnn.save(path, tree)
    with safetensors.safe_open(path, "np") as file:
        structure = json.loads(file.metadata()["structure"])
    outcomes = set()
    for variant in changed(structure):
        path.write_bytes(forged(json.dumps(variant)))
        for like in None, tree:
            try:
                jaxrnn.load(path, like)
                outcomes.add("loaded")
            except ValueError as error:
                outcomes.add(str(error)[: len("Cannot load")])
    assert outcomes == {"loaded", "Cannot load"}
