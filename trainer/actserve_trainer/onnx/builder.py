"""An agent as the graph of a bundle, and back."""

import math

import numpy as np
import onnx
from onnx import numpy_helper
from torch import Tensor

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import choices
from actserve_trainer.deep.agent import MEMORY, STARTED, Agent
from actserve_trainer.deep.cells import LSTM
from actserve_trainer.deep.distributions import Gaussian
from actserve_trainer.deep.encoders import CLIP, ImageEncoder, RowEncoder
from actserve_trainer.deep.memory import Recurrent
from actserve_trainer.deep.observations import Image
from actserve_trainer.deep.perceptron import Perceptron
from actserve_trainer.onnx.graph import Graph, Weight


def to_onnx(agent: Agent) -> bytes:
    """The graph for `agent.outputs`."""
    return bytes(_build(agent, Graph()).SerializeToString())


def load_weights(agent: Agent, data: bytes) -> None:
    """From a graph that `to_onnx` wrote for an agent of the same architecture."""
    graph, stored = Graph(), onnx.load_from_string(data).graph
    own = _build(agent, graph).graph
    constants = {constant.name: numpy_helper.to_array(constant) for constant in stored.initializer}
    # The value comes last, and a critic of standardised returns is not exported.
    alike = all(ours == theirs for ours, theirs in zip(own.node, stored.node, strict=False))
    weights = {name: weight for name, weight in graph.weights.items() if name in constants}
    if not alike or any(constants[name].shape != weight.tensor.shape for name, weight in weights.items()):
        raise InvalidInput("its network is not the one that these settings make for this environment")
    for name, (tensor, scale, shift) in weights.items():
        tensor.copy_((tensor.new_tensor(constants[name]) - shift) / scale)


def _build(agent: Agent, graph: Graph) -> onnx.ModelProto:
    x, width = _encoded(graph, agent), agent.distribution.width
    if agent.memory:
        x = graph.joined([x, _remembered(graph, agent.memory, x)])
    trunk = _trunk(graph, agent.actor, x)
    weight, bias = (part[:width] for part in agent.actor.layers[-1])
    if isinstance(gaussian := agent.distribution, Gaussian):
        radius = gaussian.radius
        scaled = Weight(weight, radius[:, None]), Weight(bias, radius, gaussian.center)
        mean = graph("Gemm", trunk, *scaled, output="mean", transB=1)
        graph("Expand", Weight(gaussian.log_std, shift=radius.log()), graph("Shape", mean), output="log_std")
        shapes = {"mean": [width], "log_std": [width]}
    else:
        shapes = {_linear(graph, trunk, weight, bias, output="logits"): [width]}
    if agent.settings.has_value:
        trunk = _trunk(graph, agent.critic, x) if agent.critic else trunk
        value = graph("Gemm", trunk, *(Weight(part, agent.reward_scale) for part in agent.value_head), transB=1)
        shapes[graph("Reshape", value, [-1], output="value")] = []
    state = {name: (held.cpu().numpy().dtype, held.shape[1:]) for name, held in agent.initial_state(0).items()}
    inputs = {path: (leaf.dtype, leaf.shape) for path, leaf in agent.layout.leaves}
    outputs = {name: (np.float32, shape) for name, shape in shapes.items()}
    return graph.model(
        {**inputs, **{f"state.{name}": port for name, port in state.items()}},
        {**outputs, **{f"next_state.{name}": port for name, port in state.items()}},
    )


def _encoded(graph: Graph, agent: Agent) -> str:
    layout, frames, parts = agent.layout, agent.settings.frames, []
    if frames > 1:
        started = graph("Greater", f"state.{STARTED}", np.float32(0))
        graph("Expand", np.float32(1), graph("Shape", f"state.{STARTED}"), output=f"next_state.{STARTED}")

    def stacked(name: str, newest: str, width: int, axes: int) -> str:
        """As `memory.stack_frames`."""
        ones = [1] * (axes - 2)
        padding = graph("Tile", newest, [1, frames - 1, *ones])
        history = graph("Where", graph("Reshape", started, [-1, 1, *ones]), f"state.{name}", padding)
        graph.columns(stack := graph.joined([history, newest]), width, width * frames, f"next_state.{name}")
        return stack

    if layout.elements:
        x = _rows(graph, agent)
        if frames > 1:
            x = graph("Reshape", stacked("frames.rows", x, layout.elements, 2), [-1, layout.elements])
        x = _row_features(graph, agent.rows, x)
        parts.append(graph("Reshape", x, [-1, frames * layout.features]) if frames > 1 else x)
    for i, (image, encoder) in enumerate(zip(layout.images, agent.images, strict=True)):
        x = _channels_first(graph, layout.leaves[image.leaf][0], image)
        x = stacked(f"frames.image{i}", x, image.shape[0], 4) if frames > 1 else x
        parts.append(_image_features(graph, encoder, x))
    return graph.joined(parts)


def _rows(graph: Graph, agent: Agent) -> str:
    columns = []
    for x, leaf in agent.layout.row_leaves.items():
        if any(starts := choices(leaf)[1]):
            x = graph("Sub", x, np.reshape(starts, leaf.shape))
        if leaf.dtype != np.float32:
            x = graph.cast(x, np.float32)
        columns.append(x if len(leaf.shape) == 1 else graph("Reshape", x, [-1, math.prod(leaf.shape)]))
    return graph.joined(columns)


def _row_features(graph: Graph, encoder: RowEncoder, rows: str) -> str:
    parts = []
    if len(encoder.numeric):
        x = graph("Gather", rows, encoder.numeric, axis=1) if len(encoder.coded) else rows
        if len(encoder.cells):
            cells = graph("Unsqueeze", graph("Gather", rows, encoder.cells, axis=1), [1])
            shifted = graph("Flatten", graph("Floor", graph("Mul", cells, encoder.shifts)))
            even = graph("Mul", graph("Floor", graph("Mul", shifted, np.float32(0.5))), np.float32(2))
            x = graph.joined([x, graph("Sub", shifted, even)])
        if encoder.normalizes:
            x = graph("Mul", graph("Sub", x, Weight(encoder.mean)), Weight(encoder.scale))
            x = graph("Clip", x, np.float32(-CLIP), np.float32(CLIP))
        parts.append(x)
    if len(encoder.coded):
        matches = graph("Equal", graph("Gather", rows, encoder.coded, axis=1), encoder.codes)
        parts.append(graph.cast(matches, np.float32))
    return graph.joined(parts)


def _channels_first(graph: Graph, x: str, image: Image) -> str:
    return graph("Transpose", x, perm=[0, 3, 1, 2]) if image.channels_last else graph("Reshape", x, [-1, *image.shape])


def _image_features(graph: Graph, encoder: ImageEncoder, pixels: str) -> str:
    x = graph("Div", graph.cast(pixels, np.float32), np.float32(255))
    for layer in encoder.convolutions:
        x = graph("Relu", graph("Conv", x, *map(Weight, layer.parameters()), strides=layer.stride))
    return graph("Relu", _linear(graph, graph("Flatten", x), encoder.linear.weight, encoder.linear.bias))


def _remembered(graph: Graph, memory: Recurrent, x: str) -> str:
    """One step of the cell, by the equations in `cells`. Gives h."""
    size, state, next_state = memory.size, f"state.{MEMORY}", f"next_state.{MEMORY}"

    def gates(sums: str, count: int) -> list[str]:
        return [graph.columns(sums, i * size, (i + 1) * size) for i in range(count)]

    x = graph("Relu", _linear(graph, x, memory.embedding.weight, memory.embedding.bias))
    from_input = _linear(graph, x, *memory.from_input.parameters())
    if memory.cell is LSTM:
        h, c = gates(state, 2)
        i, f, g, o = gates(graph("Add", from_input, _linear(graph, h, *memory.from_state.parameters())), 4)
        c = graph("Add", graph("Mul", graph("Sigmoid", f), c), graph("Mul", graph("Sigmoid", i), graph("Tanh", g)))
        h = graph("Mul", graph("Sigmoid", o), graph("Tanh", c))
        graph("Concat", h, c, axis=1, output=next_state)
        return h
    from_state = _linear(graph, state, *memory.from_state.parameters())
    r, z = gates(graph("Sigmoid", graph("Add", from_input, from_state)), 2)
    input_n, state_n = (graph.columns(sums, 2 * size, 3 * size) for sums in (from_input, from_state))
    n = graph("Tanh", graph("Add", input_n, graph("Mul", r, state_n)))
    return graph("Add", n, graph("Mul", z, graph("Sub", state, n)), output=next_state)


def _trunk(graph: Graph, network: Perceptron, x: str) -> str:
    for weight, bias in network.layers[:-1]:
        x = graph(network.activation.capitalize(), _linear(graph, x, weight, bias))
    return x


def _linear(graph: Graph, x: str, *weight_and_bias: Tensor, output: str = "") -> str:
    return graph("Gemm", x, *map(Weight, weight_and_bias), output=output, transB=1)
