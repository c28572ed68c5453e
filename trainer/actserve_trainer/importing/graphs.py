"""Editing ONNX graphs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from actserve_policy.bundle import MAX_MODEL_BYTES
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

IR_VERSION = 10
"""Exporters stamp their own newest, which the oldest supported onnxruntime would refuse."""


class Nodes:
    """Collects nodes. The source sets the opset, so use only operators that are the same from opset 9 on."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, operator: str, *inputs: str | Array | np.generic, name: str = "", **attributes: Any) -> str:
        """Takes tensors by name and constants as arrays, and gives the name of the result."""
        name = name or f"{operator}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def cast(self, tensor: str, dtype: Any) -> str:
        return self.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, tensor: str, *shape: int, name: str = "") -> str:
        return self.add("Reshape", tensor, np.array(shape, np.int64), name=name)

    def one_hot(self, tensor: str, counts: Sequence[int], starts: Sequence[int]) -> str:
        """[N, elements] whole numbers as [N, sum(counts)] booleans."""
        repeated = self.add("Gather", self.cast(tensor, np.int64), np.repeat(range(len(counts)), counts), axis=1)
        return self.add("Equal", repeated, one_hot_columns(counts, starts))

    def _constant(self, value: Array | np.generic) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"constant_{len(self.constants)}"))
        return self.constants[-1].name


def one_hot_columns(counts: Sequence[int], starts: Sequence[int]) -> Array:
    """The value that each column of a one-hot code stands for."""
    return np.concatenate([np.arange(start, start + count) for count, start in zip(counts, starts, strict=True)])


def tensor_info(name: str, dtype: Any, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk(attribute.g.node)


def needed(graph: onnx.GraphProto, outputs: Sequence[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that these outputs depend on, and the names of all that those read."""
    kept, read = [], set(outputs)
    for node in reversed(graph.node):
        if read.intersection(node.output):
            kept.append(node)
            read.update(name for inner in walk([node]) for name in inner.input if name)
    return kept[::-1], read


def serialised(model: onnx.ModelProto) -> bytes:
    """One file, without the exporter's notes: they quote source code and the paths of the machine that it ran on."""
    graph = model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    for part in (model, graph, *walk(nodes), *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    model.ir_version = IR_VERSION
    if model.ByteSize() >= MAX_MODEL_BYTES:
        raise InvalidInput(f"the network is larger than the limit of {MAX_MODEL_BYTES // 2**30} GiB")
    data: bytes = model.SerializeToString()
    return data
