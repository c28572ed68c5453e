"""A bundle's network or table, as the first part of an exported graph."""

import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

from actserve_policy.description import OUTPUT_NAMES, Description
from actserve_policy.errors import InvalidInput
from actserve_policy.inputs import is_mask_path
from actserve_policy.models.table import StateIndex
from actserve_policy.spaces import Array, leaves
from actserve_trainer.exporting.guards import guarded, within
from actserve_trainer.exporting.heads import Tensor
from actserve_trainer.onnx.graphs import NEWEST_OPSET, conversion_problem, in_opset, needed, opset_of, prefixed
from actserve_trainer.onnx.nodes import Nodes

TABLE_WEIGHTS = "q_table"
OLDEST_OPSET = 15
"""The first with optional inputs. The operators that an export adds are the same from here to `NEWEST_OPSET`."""

_NETWORK = "network/"  # keeps the network's names apart from the new ones


@dataclass(frozen=True)
class ModelNodes:
    """What has been added to a graph."""

    outputs: dict[str, Tensor]
    """By their names in the bundle."""
    opsets: list[onnx.OperatorSetIdProto]
    functions: list[onnx.FunctionProto] = field(default_factory=list)


def add_network(graph: Nodes, description: Description, data: bytes, inputs: list[str]) -> ModelNodes:
    """`inputs` are the leaves of the observation and then the state. A critic is left out."""
    model = _in_fitting_opset(onnx.load_from_string(data))
    _spell_out_casts(model)
    network = prefixed(model.graph, _NETWORK)
    weights = {tensor.name for tensor in network.initializer}
    state = [_NETWORK + tensor.input_name for tensor in description.state]
    observation = [info.name for info in network.input if info.name not in weights and info.name not in state]
    for given, taken in zip(inputs, observation + state, strict=True):
        graph("Identity", given, output=taken)
    names = [*OUTPUT_NAMES[description.output], *(tensor.output_name for tensor in description.state)]
    nodes, read = needed(network, [_NETWORK + name for name in names])
    graph.nodes += nodes
    graph.constants += [tensor for tensor in network.initializer if tensor.name in read]
    declared = {info.name: info.type.tensor_type.elem_type for info in network.output}
    outputs = {
        name: Tensor(_NETWORK + name, helper.tensor_dtype_to_np_dtype(declared[_NETWORK + name])) for name in names
    }
    return ModelNodes(outputs, list(model.opset_import), list(model.functions))


def _in_fitting_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    own = opset_of(model) or OLDEST_OPSET
    if OLDEST_OPSET <= own <= NEWEST_OPSET:
        return model
    version = OLDEST_OPSET if own < OLDEST_OPSET else NEWEST_OPSET
    try:
        return in_opset(model, version)
    except Exception as error:  # the converter's errors share no other base
        raise InvalidInput(
            f"the network has opset {own}, and cannot be converted to {version}"
            f" ({conversion_problem(error)}): import it again from a file with an opset from"
            f" {OLDEST_OPSET} to {NEWEST_OPSET}"
        ) from None


def _spell_out_casts(model: onnx.ModelProto) -> None:
    """Makes each CastLike a Cast. onnxruntime warns at every load of one that casts a constant, as torch's do."""
    nodes = [node for node in model.graph.node if node.op_type == "CastLike"]
    if not nodes:
        return
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*typed.input, *typed.value_info, *typed.output)}
    types |= {tensor.name: tensor.data_type for tensor in typed.initializer}
    for node in nodes:
        if wanted := types.get(node.input[1]):
            node.CopyFrom(helper.make_node("Cast", node.input[:1], node.output, node.name, to=wanted))


def add_table(graph: Nodes, description: Description, q_values: Array, inputs: list[str]) -> ModelNodes:
    """It stays float64: as float32, values that are close would tie, and another action could win."""
    index = StateIndex(description.observation_space)
    columns = [
        graph.reshape(graph.cast(given, np.int64), -1, math.prod(leaf.shape))
        for given, (path, leaf) in zip(inputs, leaves(description.observation_space), strict=True)
        if not is_mask_path(path)
    ]
    digits = graph("Sub", graph.joined(columns), np.array(index.starts))
    fits = within(graph, digits, np.array(0), np.array(index.counts) - 1)
    digits = guarded(graph, digits, fits, "the Q-table has no row for the observation")
    rows = graph("ReduceSum", graph("Mul", digits, np.array(index.strides)), np.array([1]), keepdims=0)
    graph.constants.append(numpy_helper.from_array(q_values, TABLE_WEIGHTS))
    outputs = {"q_values": Tensor(graph("Gather", TABLE_WEIGHTS, rows), q_values.dtype)}
    return ModelNodes(outputs, [helper.make_opsetid("", OLDEST_OPSET)])


def table_of(model: onnx.ModelProto) -> Array | None:
    """The Q-values in an exported file, if it is a table's."""
    found = (tensor for tensor in model.graph.initializer if tensor.name == TABLE_WEIGHTS)
    return next(map(numpy_helper.to_array, found), None)
