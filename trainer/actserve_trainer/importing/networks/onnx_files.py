"""Reads and runs ONNX files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.external_data_helper import ExternalDataInfo

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array
from actserve_trainer.importing.conversion import explaining, summary
from actserve_trainer.importing.lfs import refuse_lfs_pointer
from actserve_trainer.importing.networks.feeds import GraphInput
from actserve_trainer.importing.networks.opsets import with_supported_opset
from actserve_trainer.onnx.graphs import serialised, session_for, walk
from actserve_trainer.onnx.nodes import Nodes


class OnnxFile:
    def __init__(self, path: Path, model: onnx.ModelProto) -> None:
        self.path = path
        self.model = model
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self._session = _session(self.model, path)
        self.ports = [_port(info) for info in self.model.graph.input]
        self.outputs = [info.name for info in self.model.graph.output if info.type.HasField("tensor_type")]

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        return dict(zip(self.outputs, self._session.run(self.outputs, inputs), strict=True))

    def evaluate(self, tensors: Sequence[str], inputs: Mapping[str, Array] | None = None) -> list[Array]:
        """Any tensors of the graph, for one observation. Inputs that are not given are ones."""
        session = self._session
        if inner := set(tensors) - set(self.outputs):
            opened = onnx.ModelProto()
            opened.CopyFrom(self.model)
            opened.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
            session = _session(opened, self.path)
        ones = {port.name: np.ones_like(port.zeros()) for port in self.ports}
        with explaining("the network fails on an observation"):
            return list(session.run(list(tensors), ones | dict(inputs or {})))

    def extend(self, graph: Nodes, outputs: Sequence[str]) -> None:
        """Adds nodes at the end, and makes some tensors outputs."""
        self.model.graph.node.extend(graph.nodes)
        self.model.graph.initializer.extend(graph.constants)
        new = [name for name in outputs if name not in self.outputs]
        self.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in new)
        self.outputs += new
        self._session = _session(self.model, self.path)


def read_model(path: Path) -> onnx.ModelProto:
    with explaining(f"{path} is damaged, cut short, or no ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not (model.opset_import and model.graph.input and model.graph.output):
            raise ValueError("it lacks inputs, outputs or an operator set")
    for side_file in {ExternalDataInfo(tensor).location for tensor in model.graph.initializer} - {""}:
        refuse_lfs_pointer(path.parent / Path(side_file).name)
    with explaining(f"{path} keeps its weights in a side file, which must lie whole in the same folder"):
        onnx.load_external_data_for_model(model, str(path.parent))
    model = with_supported_opset(model, path)
    weights = {tensor.name for tensor in model.graph.initializer}  # some exporters list these as inputs too
    inputs = [info for info in model.graph.input if info.name not in weights]
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    return model


def _session(model: onnx.ModelProto, path: Path) -> onnxruntime.InferenceSession:
    data = serialised(model)
    try:
        return session_for(data)
    except Exception as error:  # onnxruntime's errors share no other base
        for node in walk(model.graph.node):
            if not onnx.defs.has(node.op_type, node.domain) and node.op_type in str(error):
                raise InvalidInput(
                    f"{path} uses the unknown operator {node.domain or 'ai.onnx'}.{node.op_type}: export the network"
                    " with standard ONNX operators alone"
                ) from None
        raise InvalidInput(f"onnxruntime cannot load {path}: {summary(error)}") from None


def _port(info: onnx.ValueInfoProto) -> GraphInput:
    tensor = info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else np.dtype(object)
    if dtype.kind not in "biuf":
        raise InvalidInput(f"the network's input {info.name!r} is not a tensor of numbers")
    shape = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return GraphInput(info.name, dtype, shape if tensor.HasField("shape") else None)
