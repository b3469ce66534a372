"""Reading an ONNX file: its nodes at any depth, and the values that it fixes."""

from __future__ import annotations

import collections
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

# Exporters rearrange weights with these. Nothing else in a file is evaluated.
REARRANGING = ("Cast", "Concat", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
REPEATING = ("Expand", "Gather", "Tile")
STANDARD_DOMAINS = ("", "ai.onnx")
MAX_DEPTH = 64  # of the operations that lead to a weight
MAX_GROWTH = 64  # of their results in all, over the stored values that they read

Scope = collections.ChainMap[str, Any]  # a value's name -> the stored tensor or the node that gives it


class Model:
    """An ONNX file. External data is read only when it is asked for, and only from the file's folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import onnx
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

        self.onnx = onnx
        self.folder = Path(path).absolute().parent.resolve()
        try:
            self.proto = onnx.load(path, format="protobuf", load_external_data=False)
        except DecodeError as error:
            raise ValueError(f"it is truncated, or is not an ONNX file ({error}).") from None
        if not self.proto.HasField("graph"):
            raise ValueError("it is not an ONNX model: it has no graph.")
        self._values: dict[tuple[int, str], tuple[Any, np.ndarray | None]] = {}
        self._allowance = 2**20

    def nodes(self, graph: Any = None, outer: Scope | None = None) -> Iterator[tuple[Any, Scope]]:
        """Every node, those in branches and loops included, with the values that it can see."""
        graph = self.proto.graph if graph is None else graph
        names: dict[str, Any] = dict.fromkeys(value.name for value in graph.input)
        names |= {tensor.name: tensor for tensor in graph.initializer}
        names |= {output: node for node in graph.node for output in node.output if output}
        scope = collections.ChainMap(names) if outer is None else outer.new_child(names)
        for node in graph.node:
            yield node, scope
            for attribute in node.attribute:
                for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    yield from self.nodes(inner, scope)

    def attributes(self, node: Any) -> dict[str, Any]:
        def decoded(value: Any) -> Any:
            if isinstance(value, list):
                return [decoded(item) for item in value]
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return {entry.name: decoded(self.onnx.helper.get_attribute_value(entry)) for entry in node.attribute}

    def constant(self, name: str, scope: Scope, depth: int = 0) -> np.ndarray | None:
        """The value called `name`, or None if it is not a rearrangement of what the file stores."""
        if depth > MAX_DEPTH:
            raise ValueError(f"{name!r} is behind more than {MAX_DEPTH} operations, or depends on itself.")
        source = scope.get(name)
        key = id(source), name
        if key not in self._values:
            value = None
            if isinstance(source, self.onnx.TensorProto):
                value = self._stored(source)
            elif source is not None:
                value = self._computed(source, name, scope, depth)
            self._values[key] = source, value  # holding the source keeps its id from being reused
        return self._values[key][1]

    def holds_stored_values(self, name: str, scope: Scope) -> bool:
        """Whether `name` is made, in any part, by moving or repeating stored values other than zero."""
        pending, seen = [name], {name}
        while pending:
            source: Any = scope.get(name := pending.pop())
            operation = getattr(source, "op_type", None)
            if operation in (*REARRANGING, *REPEATING):
                inputs = set(source.input if operation == "Concat" else source.input[:1]) - seen
                pending += inputs
                seen |= inputs
            elif operation == "ConstantOfShape":
                if any(self._stored(entry.t).any() for entry in source.attribute if entry.name == "value"):
                    return True
            elif operation in (None, "Constant") and np.any(self.constant(name, scope)):
                return True
        return False

    def _stored(self, tensor: Any) -> np.ndarray:
        for entry in tensor.external_data:
            if entry.key == "location" and not (self.folder / entry.value).resolve().is_relative_to(self.folder):
                raise ValueError(f"{tensor.name!r} is stored in {entry.value!r}, which is outside the model's folder.")
        try:
            array = self.onnx.numpy_helper.to_array(tensor, str(self.folder))
        except (self.onnx.checker.ValidationError, OSError, ValueError, TypeError, KeyError) as error:
            raise ValueError(f"the tensor {tensor.name!r} cannot be read ({error}).") from None
        self._allowance += MAX_GROWTH * array.size
        return array

    def _computed(self, node: Any, name: str, scope: Scope, depth: int) -> np.ndarray | None:
        if node.domain not in STANDARD_DOMAINS:
            return None
        if node.op_type == "Constant":
            options = self.attributes(node)
            if "value" in options:
                return self._stored(options["value"])
            types = {
                "value_int": np.int64,
                "value_ints": np.int64,
                "value_float": np.float32,
                "value_floats": np.float32,
            }
            return next((np.array(options[option], types[option]) for option in types if option in options), None)
        if node.op_type not in REARRANGING:
            return None
        inputs = {}
        for argument in filter(None, node.input):
            if (value := self.constant(argument, scope, depth + 1)) is None:
                return None
            inputs[argument] = value
            self._allowance -= value.size
        if self._allowance < 0:
            raise ValueError(f"computing {name!r} takes more than {MAX_GROWTH} times the weights that it reads.")
        if any(entry.type not in (entry.INT, entry.INTS) for entry in node.attribute) or any(
            entry.name == "num_outputs" and entry.i != len(node.output) for entry in node.attribute
        ):
            raise ValueError(f"the {node.op_type} that gives {name!r} has attributes that do not fit it.")
        return self._evaluated(node, name, inputs)

    def _evaluated(self, node: Any, name: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
        from onnx.reference import ReferenceEvaluator

        helper = self.onnx.helper
        arguments = [helper.make_empty_tensor_value_info(argument) for argument in inputs]
        graph = helper.make_graph([node], "weight", arguments, [helper.make_empty_tensor_value_info(name)])
        opsets = {"": max((o.version for o in self.proto.opset_import if o.domain in STANDARD_DOMAINS), default=1)}
        try:
            return np.asarray(ReferenceEvaluator(graph, opsets=opsets).run(None, inputs)[0])  # type: ignore[index, unused-ignore]
        except Exception as error:  # the evaluator has no error type of its own
            raise ValueError(f"the {node.op_type} that gives {name!r} fails ({error!s:.200}).") from None
