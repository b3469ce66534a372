"""ONNX Runtime's RNN, GRU and LSTM operators, with constant weights that it packs ahead of time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from benchmarks import machine
from benchmarks.entry import Entry
from benchmarks.problems import BUILT_IN, Arrays, Problem, Recurrence, Step

COLUMN = "onnxruntime"

# The operator, and where each of its gates is in jaxrnn's order.
_OPERATORS = {"elman": ("RNN", [0]), "gru": ("GRU", [1, 0, 2]), "lstm": ("LSTM", [0, 3, 1, 2])}


def supports(platform: str) -> bool:
    return platform == "cpu"


def entries(problem: Problem) -> Iterator[Entry]:
    if problem.cell not in BUILT_IN or problem.dtype != "float32":
        return
    if isinstance(problem, Step):
        state = {name: part[None] for name, part in zip(("h", "c"), problem.state, strict=False)}
        yield _entry(problem.cell, problem.weights, {"x": problem.x[None], **state}, "y", 1)
    elif isinstance(problem, Recurrence) and problem.mode == "forward" and problem.resets is None:
        # Threads can cost a single row more than they gain.
        for threads in sorted({1, machine.cores()} if problem.batch == 1 else {machine.cores()}):
            yield _entry(problem.cell, problem.weights, {"x": problem.xs}, "ys", threads)


def _entry(cell: str, weights: Arrays, feeds: Arrays, output: str, threads: int) -> Entry:
    operator, order = _OPERATORS[cell]
    width = len(weights["state_weight"])

    def reordered(array: np.ndarray) -> np.ndarray:
        gates = np.split(array.T, len(order))
        return np.concatenate([gates[gate] for gate in order])[None]

    state_bias = np.zeros_like(weights["bias"])
    state_bias[-width:] = weights.get("candidate_bias", 0)
    constants = {
        "W": reordered(weights["input_weight"]),
        "R": reordered(weights["state_weight"]),
        "B": np.concatenate([reordered(weights["bias"]), reordered(state_bias)], 1),
    }
    state = list(feeds)[1:]
    node = helper.make_node(operator, ["x", *constants, *([""] if state else []), *state], [output], hidden_size=width)
    if cell == "gru":
        node.attribute.append(helper.make_attribute("linear_before_reset", 1))
    graph = helper.make_graph(
        [node],
        cell,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feeds.items()],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def read(result: list[np.ndarray]) -> Arrays:
        return {output: result[0][0, 0] if state else result[0][:, 0]}

    return Entry(COLUMN, f"threads {threads}", lambda: session.run(None, feeds), read)
