"""Imports from ONNX files, judged by ONNX Runtime on random weights."""

import io

import jax
import numpy as np
import pytest
from support import assert_close, normal

import jaxrnn
from jaxrnn import interop

onnx = pytest.importorskip("onnx")
helper, from_array = onnx.helper, onnx.numpy_helper.from_array

XS, LENGTHS = normal(4, 2, 3), np.array([2, 4], np.int32)


def recurrent(operator="GRU", roles=("W", "R", "B"), name="rnn", **attributes):
    """A node and its random weights."""
    count, width = 1 + (attributes.get("direction") == "bidirectional"), {"RNN": 5, "GRU": 15, "LSTM": 20}[operator]
    shapes = {"W": (count, width, 3), "R": (count, width, 5), "B": (count, 2 * width), "P": (count, 15)}
    inputs = [
        "X",
        *(role * (role in roles) for role in ("W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")),
    ]
    outputs = ["Y", "Y_h", "Y_c"]
    if operator != "LSTM":
        inputs, outputs = inputs[:6], outputs[:2]
    node = helper.make_node(operator, inputs, outputs, name, hidden_size=5, **attributes)
    return node, {role: 0.5 * normal(*shape) for role, shape in shapes.items() if role in roles}


def graph_of(nodes, stored, fed=None):
    inputs = [
        helper.make_tensor_value_info(name, from_array(array).data_type, None) for name, array in (fed or {}).items()
    ]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in nodes[-1].output]
    return helper.make_graph(
        nodes, "graph", inputs, outputs, [from_array(array, name) for name, array in stored.items()]
    )


def write(folder, nodes, stored, fed=None, **options):
    model = helper.make_model(graph_of(nodes, stored, fed), opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, folder / "model.onnx", **options)
    return folder / "model.onnx"


def imported(folder, nodes, stored, **options):
    return jaxrnn.from_onnx(write(folder, nodes, stored), **options)


@pytest.fixture
def expected(tmp_path):
    """The import of the plain node that the tests of graphs disguise."""
    node, stored = recurrent()
    return imported(tmp_path, [node], stored)


@pytest.mark.parametrize(
    ("operator", "roles", "attributes"),
    [
        ("RNN", "W R B", {}),
        ("RNN", "W R", {"direction": "bidirectional", "activations": ["Relu", "Softsign"]}),
        ("RNN", "W R B", {"direction": "bidirectional", "activations": ["Sigmoid", "Softplus"]}),
        ("GRU", "W R B", {}),
        ("GRU", "W R B", {"direction": "reverse", "linear_before_reset": 1}),
        ("LSTM", "W R B", {"activations": ["Sigmoid", "Tanh", "Tanh"], "input_forget": 0}),
        ("LSTM", "W R B P", {"direction": "bidirectional"}),
    ],
)
def test_a_node_matches_with_lengths_and_a_state_and_can_be_saved(tmp_path, operator, roles, attributes):
    runtime = pytest.importorskip("onnxruntime")
    count = 1 + (attributes.get("direction") == "bidirectional")
    start = {
        name: normal(count, 2, 5, seed=seed)
        for seed, name in enumerate(["initial_h", "initial_c"][: 1 + (operator == "LSTM")])
    }
    fed = {"X": XS, "sequence_lens": LENGTHS} | start
    node, stored = recurrent(operator, [*roles.split(), *fed], **attributes)
    path = write(tmp_path, [node], stored, fed)
    expected, *final = runtime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, fed)

    jaxrnn.save(tmp_path / "layers", jaxrnn.from_onnx(path))
    layer = jaxrnn.load(tmp_path / "layers")["rnn"]
    state = interop.state_from_onnx(layer, tuple(start.values()))
    state, ys = jaxrnn.scan(layer, XS, state=state, lengths=LENGTHS, time_major=True)
    assert_close(ys, expected.swapaxes(1, 2).reshape(4, 2, -1), 1e-5)
    assert_close(tuple(jax.tree.leaves(interop.state_to_onnx(layer, state))), tuple(final), 1e-5)


def test_layout_changes_the_states_and_not_the_weights(tmp_path, expected):
    node, stored = recurrent(layout=1)
    assert_close(layers := imported(tmp_path, [node], stored), expected, 0)
    state = interop.state_from_onnx(layers["rnn"], normal(2, 1, 5), layout=1)
    assert_close(state, normal(2, 1, 5)[:, 0], 0)
    assert_close(interop.state_to_onnx(layers["rnn"], state, layout=1), normal(2, 1, 5), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folding", [True, False])
def test_what_torch_exports_is_what_torch_holds(tmp_path, folding):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, file = torch.nn.LSTM(3, 5, 2, bidirectional=True), io.BytesIO()
    torch.onnx.export(module, (torch.tensor(XS),), file, dynamo=False, do_constant_folding=folding)
    (tmp_path / "model.onnx").write_bytes(file.getvalue())
    assert_close(jaxrnn.Stack(jaxrnn.from_onnx(tmp_path / "model.onnx").values()), jaxrnn.from_torch(module), 0)


def test_weights_may_be_constant_nodes_and_rearranged(tmp_path, expected):
    node, stored = recurrent()
    nodes = [
        helper.make_node("Constant", [], ["turned"], value=from_array(stored.pop("W")[0].T)),
        helper.make_node("Transpose", ["turned"], ["flat"]),
        helper.make_node("Constant", [], ["axes"], value_ints=[0]),
        helper.make_node("Unsqueeze", ["flat", "axes"], ["W"]),
    ]
    assert_close(imported(tmp_path, [*nodes, node], stored), expected, 0)


def test_nodes_in_branches_and_without_names_are_found(tmp_path, expected):
    node, stored = recurrent(name="")
    choice = helper.make_node(
        "If", ["flag"], ["out"], then_branch=graph_of([node], {}), else_branch=graph_of([node], {})
    )
    assert_close(imported(tmp_path, [choice], stored), {"Y": expected["rnn"], "Y#1": expected["rnn"]}, 0)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    node, stored = recurrent()
    return write(folder, [node], stored, save_as_external_data=True, location="weights", size_threshold=0)


def test_external_weights_are_read(external, expected):
    assert_close(jaxrnn.from_onnx(str(external)), expected, 0)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_weights_outside_the_folder_are_refused(external, tmp_path, way):
    outside = (external.parent / "weights").rename(tmp_path / "weights")
    if way == "link":
        (external.parent / "weights").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = {"relative": "../weights", "absolute": str(outside), "link": "weights"}[way]
    external.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        jaxrnn.from_onnx(external)


def test_external_weights_that_are_short_or_absent_are_refused(external):
    (external.parent / "weights").write_bytes(b"short")
    with pytest.raises(ValueError, match="'W' cannot be read"):
        jaxrnn.from_onnx(external)
    (external.parent / "weights").unlink()
    with pytest.raises(ValueError, match="'W' cannot be read"):
        jaxrnn.from_onnx(external)


@pytest.mark.parametrize(
    ("operator", "attributes", "words"),
    [
        ("LSTM", {"clip": 3.0}, "clip=3.0"),
        ("LSTM", {"input_forget": 1}, "input_forget=1"),
        ("GRU", {"activations": ["HardSigmoid", "Tanh"]}, "activations=.'HardSigmoid"),
        ("RNN", {"activations": ["LeakyRelu"]}, "activations=.'LeakyRelu"),
        ("RNN", {"direction": "sideways"}, "direction='sideways'"),
        ("RNN", {"novelty": 1}, "novelty=1"),
    ],
)
def test_what_cannot_be_represented_is_refused_by_name(tmp_path, operator, attributes, words):
    node, stored = recurrent(operator, **attributes)
    with pytest.raises(ValueError, match=f"node 'rnn': {words}"):
        imported(tmp_path, [node], stored)


def test_a_learned_initial_state_is_not_dropped_unless_the_caller_says_so(tmp_path, expected):
    node, stored = recurrent(roles=("W", "R", "B", "initial_h"))
    nodes = [helper.make_node("Expand", ["start", "shape"], ["initial_h"]), node]
    with pytest.raises(ValueError, match=r"ignore=\['initial_h'\]"):
        imported(tmp_path, nodes, stored | {"start": normal(1, 1, 5)})
    assert_close(imported(tmp_path, nodes, stored | {"start": normal(1, 1, 5)}, ignore=["initial_h"]), expected, 0)
    assert_close(imported(tmp_path, nodes, stored | {"start": np.zeros((1, 1, 5), np.float32)}), expected, 0)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([], "W, 'W', is an input or is computed"),
        ([helper.make_node("Tile", ["0", "0"], ["W"])], "is an input or is computed"),
        ([helper.make_node("Identity", ["W"], ["W"])], "depends on itself"),
        ([helper.make_node("Identity", ["0"], ["W"])], r"'W' must have shape \(1, 15, 3\)"),
        ([helper.make_node("Transpose", ["0"], ["W"], perm=[7])], "Transpose that gives 'W' fails"),
        (
            [helper.make_node("Concat", [str(i)] * 2, [str(i + 1) if i < 49 else "W"], axis=0) for i in range(50)],
            "64 times",
        ),
        ([helper.make_node("DynamicQuantizeLSTM", [], ["q"], domain="com.microsoft")], "DynamicQuantizeLSTM"),
    ],
)
def test_weights_that_cannot_be_had_are_refused(tmp_path, nodes, words):
    node, stored = recurrent()
    del stored["W"]
    with pytest.raises(ValueError, match=words):
        imported(tmp_path, [*nodes, node], stored | {"0": normal(1, 4, 3)})


@pytest.mark.parametrize("value", ["", "0", 0.5])
def test_an_attribute_of_another_type_is_refused(tmp_path, value):
    node, stored = recurrent(linear_before_reset=value)
    with pytest.raises(ValueError, match=r"linear_before_reset.*must be an integer"):
        imported(tmp_path, [node], stored)


def test_other_files_are_refused(tmp_path):
    path = write(tmp_path, [helper.make_node("Relu", ["X"], ["Y"])], {})
    with pytest.raises(ValueError, match="no RNN, GRU or LSTM node"):
        jaxrnn.from_onnx(path)
    for content, words in (path.read_bytes()[:-9], "truncated"), (b"", "no graph"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=words):
            jaxrnn.from_onnx(path)
