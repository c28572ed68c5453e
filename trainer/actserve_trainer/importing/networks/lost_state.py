"""Recurrent layers whose state is no input. Exporting a module that kept it in a buffer freezes it into the graph."""

import numpy as np
import onnx

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space
from actserve_trainer.importing.conversion import Ambiguous, ImportOptions
from actserve_trainer.importing.given_spaces import random_leaves
from actserve_trainer.importing.networks.feeds import Feed
from actserve_trainer.importing.networks.memories import Memory
from actserve_trainer.importing.networks.onnx_files import OnnxFile
from actserve_trainer.onnx.graphs import attribute, needed, origin, scalar, walk
from actserve_trainer.onnx.nodes import Nodes, tensor_info

# How many states each operator has. They are its inputs from the sixth on, and its outputs from the second on.
_STATES = {"RNN": 1, "GRU": 1, "LSTM": 2}
_FIRST_INPUT = 5


def restore_lost_state(file: OnnxFile, feeds: list[Feed], space: Space, given: ImportOptions) -> list[Memory]:
    """With `memory=True`, makes the layers' states inputs and outputs of the file."""
    graph = file.model.graph
    nodes = needed(graph, given.graph_outputs or file.outputs)[0]
    layers = [node for node in walk(nodes) if node.op_type in _STATES]
    observation = {feed.name: feed.values(random_leaves(space, 1)) for feed in feeds}
    lost = [node for node in layers if _starts_afresh(file, node, observation)]
    if given.memory is not False and any(_is_frozen_cell(file, node) for node in nodes):
        raise Ambiguous(
            f"{file.path} has a recurrent cell whose state is a constant, so it would forget everything after each"
            " step. If the policy carried that state, import its module or .pt file, or export the state as an input"
            " and an output",
            {"it was trained to start afresh at every step": {"memory": False}},
        )
    if given.memory and not lost:
        raise InvalidInput(f"{file.path} has no recurrent layer whose state is missing: leave out `memory=`")
    if not lost or given.memory is False:
        return []
    if given.memory is None:
        raise Ambiguous(
            f"{file.path} has a recurrent layer ({lost[0].op_type}) whose state is no input, so it would forget"
            " everything after each step. An export from TorchScript does that; the .pt file itself can be imported",
            {
                "the policy carried that state from step to step": {"memory": True},
                "it was trained to start afresh at every step": {"memory": False},
            },
        )
    if not all(node in graph.node for node in lost):
        raise InvalidInput(
            "the recurrent layer is inside a branch or a loop: export its state as an input and an output"
        )
    sequences = file.evaluate([node.input[0] for node in lost], observation)
    memories = [
        memory for i, node in enumerate(lost) for memory in _lifted(node, sequences[i].shape[1], f"restored/{i}")
    ]
    graph.input.extend(tensor_info(memory.input, memory.dtype, None) for memory in memories)
    file.extend(Nodes(), [memory.output for memory in memories])
    return memories


def _starts_afresh(file: OnnxFile, node: onnx.NodeProto, observation: dict[str, Array]) -> bool:
    """Whether the layer loses its state. One that runs over a window of several steps in one observation needs none."""
    graph = file.model.graph
    inputs = {port.name for port in file.ports}
    if node not in graph.node:
        return inputs == observation.keys()
    states = [*node.input[_FIRST_INPUT:], "", ""][: _STATES[node.op_type]]
    if all(inputs & needed(graph, [state], through_shapes=False)[1] for state in states):
        return False
    return len(file.evaluate([node.input[0]], observation)[0]) == 1


def _is_frozen_cell(file: OnnxFile, node: onnx.NodeProto) -> bool:
    """LSTMCell, GRUCell and RNNCell are exported as plain arithmetic, in which the state h enters a tanh.

    That is tanh(gate h + ...) for the first two, and tanh(W h + ...) or relu(W h + ...) for the last. An exporter may
    work W h out in advance. Then only names tell it from a bias.
    """
    graph = file.model.graph
    inputs = {port.name for port in file.ports}

    def is_constant(name: str) -> bool:
        return scalar(graph, name) is None and not inputs & needed(graph, [name], through_shapes=False)[1]

    if node.op_type not in ("Tanh", "Relu") or (total := origin(graph, node.input[0])).op_type != "Add":
        return False
    terms = [origin(graph, name) for name in total.input]
    named = any(".RNNCell" in note.value for note in total.metadata_props)
    named |= any(name.endswith("weight_ih") for term in terms for name in term.input)
    if named and any(not inputs & needed(graph, [name], through_shapes=False)[1] for name in total.input):
        return True
    for term in terms:
        state = [name for name in term.input if origin(graph, name).op_type != "Sigmoid"]
        gated = node.op_type == "Tanh" and term.op_type == "Mul" and len(state) == 1
        if (gated or term.op_type in ("Gemm", "MatMul")) and all(map(is_constant, state)):
            return True
    return False


def _lifted(node: onnx.NodeProto, rows: int, prefix: str) -> list[Memory]:
    count = _STATES[node.op_type]
    node.input.extend([""] * (_FIRST_INPUT + count - len(node.input)))
    node.output.extend([""] * (1 + count - len(node.output)))
    shape = 2 if attribute(node, "direction", b"") == b"bidirectional" else 1, rows, attribute(node, "hidden_size", 0)
    memories = []
    for i in range(count):
        node.input[_FIRST_INPUT + i] = f"{prefix}/in_{i}"
        node.output[1 + i] = node.output[1 + i] or f"{prefix}/out_{i}"
        memories.append(Memory(node.input[_FIRST_INPUT + i], node.output[1 + i], shape, np.dtype(np.float32)))
    return memories
