"""Reading ONNX graphs, and saving them for any supported onnxruntime."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import helper, numpy_helper

from actserve_policy.bundle import MAX_MODEL_BYTES
from actserve_policy.errors import InvalidInput

IR_VERSION = 10
"""Exporters stamp their own newest, which the oldest supported onnxruntime would refuse."""

NEWEST_OPSET = 21
"""The newest that the oldest supported onnxruntime, 1.22, runs whole. Of 22 it lacks a few operators."""

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")
_RESHAPING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Cast", "Expand")


def walk(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in the bodies of their loops and branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from walk(attribute.g.node)


def needed(
    graph: onnx.GraphProto, outputs: Sequence[str], through_shapes: bool = True
) -> tuple[list[onnx.NodeProto], set[str]]:
    """The nodes that these outputs depend on, and the names of all that those read."""
    kept = []
    read = set(outputs) - {""}
    for node in reversed(graph.node):
        if read.intersection(node.output) and (through_shapes or node.op_type != "Shape"):
            kept.append(node)
            read.update(name for inner in walk([node]) for name in inner.input if name)
    return kept[::-1], read


def origin(graph: onnx.GraphProto, name: str) -> onnx.NodeProto:
    """The node that computes a tensor's values, looking through reshapes and casts. An input or weight gets a blank
    one.
    """
    for node in reversed(graph.node):
        if name in node.output:
            if node.op_type not in _RESHAPING:
                return node
            name = node.input[0]
    return onnx.NodeProto(output=[name])


def attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), default)


def constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    made = {n.output[0]: a.t for n in graph.node if n.op_type == "Constant" for a in n.attribute if a.name == "value"}
    return made | {tensor.name: tensor for tensor in graph.initializer}


def scalar(graph: onnx.GraphProto, name: str) -> float | None:
    """A tensor's value, if it is one constant number."""
    tensor = constants(graph).get(origin(graph, name).output[0])
    return None if tensor is None or math.prod(tensor.dims) != 1 else float(numpy_helper.to_array(tensor).item())


def clip_bounds(graph: onnx.GraphProto, clip: onnx.NodeProto) -> tuple[float, float] | None:
    """None if they are not constant. They were attributes before opset 11."""
    low, high = (
        scalar(graph, name) if name else attribute(clip, key, default)
        for name, key, default in zip([*clip.input[1:], "", ""], ("min", "max"), (-np.inf, np.inf), strict=False)
    )
    return None if low is None or high is None else (low, high)


def prefixed(graph: onnx.GraphProto, prefix: str) -> onnx.GraphProto:
    """A copy with a prefix on every name. onnx's own `add_prefix` misses the weights that a loop's body reads."""
    copy = onnx.GraphProto()
    copy.CopyFrom(graph)
    nodes = list(walk(copy.node))
    for node in nodes:
        node.name = node.name and prefix + node.name
        for names in (node.input, node.output):
            names[:] = [name and prefix + name for name in names]
    for part in (copy, *(found.g for node in nodes for found in node.attribute if found.HasField("g"))):
        for info in (*part.input, *part.output, *part.value_info):
            info.name = prefix + info.name
        for weights in part.initializer:
            weights.name = prefix + weights.name
    return copy


def opset_of(model: onnx.ModelProto) -> int | None:
    """The version of its standard operators."""
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=None)


def in_opset(model: onnx.ModelProto, version: int) -> onnx.ModelProto:
    """The converter would leave functions as they are, so they are inlined."""
    return onnx.version_converter.convert_version(onnx.inliner.inline_local_functions(model), version)


def conversion_problem(error: Exception) -> str:
    """The cause in an error from `in_opset`, without the converter's source location."""
    return str(error).rpartition("failed: ")[2].strip()


def session_for(data: bytes) -> onnxruntime.InferenceSession:
    """A quiet, single-threaded session, for checking a graph."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)


def serialised(model: onnx.ModelProto, metadata: Mapping[str, str] | None = None) -> bytes:
    """One file, without the exporter's notes: they quote source code and the paths of the machine that it ran on."""
    graph = model.graph
    nodes = [*graph.node, *(node for function in model.functions for node in function.node)]
    for part in (model, graph, *walk(nodes), *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("doc_string")
        part.ClearField("metadata_props")
    helper.set_model_props(model, dict(metadata or {}))
    model.ir_version = IR_VERSION
    if model.ByteSize() >= MAX_MODEL_BYTES:
        raise InvalidInput(f"the network is larger than the limit of {MAX_MODEL_BYTES // 2**30} GiB")
    data: bytes = model.SerializeToString()
    return data
