"""The graph of an exported file: checks of the inputs, the model, and then a head for each leaf of the action."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from onnx import helper

from actserve_policy.actions import ActionPart, action_parts
from actserve_policy.description import OUTPUT_NAMES, Description
from actserve_policy.heads import head_of_leaf
from actserve_policy.spaces import Array, Box, choices, leaves
from actserve_trainer.exporting import heads, ports
from actserve_trainer.exporting.guards import checked_leaf, guarded, within
from actserve_trainer.exporting.heads import Tensor
from actserve_trainer.exporting.models import add_network, add_table
from actserve_trainer.exporting.ports import EPSILON, MASK, RANDOM, RAW, Port
from actserve_trainer.onnx.graphs import needed
from actserve_trainer.onnx.nodes import Nodes

_SMALLEST_UNIFORM = 2.0**-53  # the server's smallest. A 0 would draw a forbidden action, or an infinite one
_CONTINUOUS_HEADS: dict[str, type[heads.DeterministicNodes]] = {
    "gaussian": heads.ClippedGaussianNodes,
    "squashed_gaussian": heads.SquashedGaussianNodes,
    "action": heads.DeterministicNodes,
}


def exported_model(description: Description, model: bytes | Array, minimal: bool) -> onnx.ModelProto:
    """`model` is a bundle's network, or its Q-values. A `minimal` graph has no optional inputs."""
    graph = Nodes("export/")
    inputs = [checked_leaf(graph, path, leaf) for path, leaf in leaves(description.observation_space)]
    inputs += [tensor.input_name for tensor in description.state]
    if isinstance(model, bytes):
        added = add_network(graph, description, model, inputs)
    else:
        added = add_table(graph, description, model, inputs)

    outputs = ports.action_outputs(description) + ports.state_outputs(description)
    for tensor in description.state:
        graph("Identity", added.outputs[tensor.output_name].name, output=tensor.output_name)
    finite = {}
    for name, width in description.output_widths.items():
        raw = added.outputs[name]
        outputs.append(Port(graph("Identity", raw.name, output=RAW + name), raw.dtype, (width,)))
        finite[name] = _finite(graph, name, raw)

    choice = {port.name: port for port in ports.choice_inputs(description, minimal)}
    _add_actions(graph, description, finite, choice)
    whole = helper.make_graph(
        graph.nodes,
        "policy",
        [port.declared() for port in (*ports.model_inputs(description), *choice.values())],
        [port.declared() for port in outputs],
        graph.constants,
    )
    return helper.make_model(whole, opset_imports=added.opsets, functions=added.functions, producer_name="actserve")


def bundle_model(exported: onnx.ModelProto, description: Description) -> onnx.ModelProto:
    """The inverse of `exported_model`: the graph without its heads, which is what a bundle holds."""
    names = {RAW + name: name for name in OUTPUT_NAMES[description.output]}
    names |= {tensor.output_name: tensor.output_name for tensor in description.state}
    nodes, read = needed(exported.graph, list(names))
    declared = {info.name: info.type for info in exported.graph.output}
    whole = helper.make_graph(
        [*nodes, *(helper.make_node("Identity", [old], [new]) for old, new in names.items() if old != new)],
        "policy",
        [port.declared() for port in ports.model_inputs(description)],
        [helper.make_value_info(new, declared[old]) for old, new in names.items()],
        [tensor for tensor in exported.graph.initializer if tensor.name in read],
    )
    return helper.make_model(whole, opset_imports=exported.opset_import, functions=exported.functions)


def _finite(graph: Nodes, name: str, output: Tensor) -> Tensor:
    """NaN would pass through ArgMax as action 0."""
    dtype = np.promote_types(output.dtype, np.float32)
    values = graph.cast(output.name, dtype)
    largest = np.finfo(dtype).max
    problem = f"the observation is so far from what training saw that {RAW}{name} is not finite"
    return Tensor(guarded(graph, values, within(graph, values, -largest, largest), problem), dtype)


def _add_actions(graph: Nodes, description: Description, outputs: dict[str, Tensor], choice: dict[str, Port]) -> None:
    mask = _mask(graph, description, choice.get(MASK))
    epsilon = _epsilon(graph, description, choice.get(EPSILON))
    uniform = _uniform(graph, choice[RANDOM]) if RANDOM in choice else None
    used = 0
    for part in action_parts(description.action_space):
        head = _head(graph, description, part, outputs, mask, epsilon)
        count = head_of_leaf(description, part.leaf).uniforms
        if uniform is None or not count:
            action = head.greedy(graph)
        else:
            own = _columns(graph, uniform, slice(used, used + count))
            action = graph.either(_has_rows(graph, uniform), partial(head.sample, uniform=own), head.greedy)
        used += count
        graph("Identity", action, output=part.path)


def _head(
    graph: Nodes,
    description: Description,
    part: ActionPart,
    outputs: dict[str, Tensor],
    mask: str | None,
    epsilon: str | None,
) -> heads.HeadNodes:
    meaning = description.output_of(part.leaf)
    own = [
        Tensor(_columns(graph, outputs[name].name, part.columns), outputs[name].dtype) for name in OUTPUT_NAMES[meaning]
    ]
    if isinstance(part.leaf, Box):
        return _CONTINUOUS_HEADS[meaning](part.leaf, own)
    if mask is not None:
        mask = _allowing_some(graph, part, _columns(graph, mask, part.columns))
    if meaning == "inverse_gap":
        return heads.InverseGapNodes(part.leaf, own, mask)
    if epsilon is None:
        return heads.CategoricalNodes(part.leaf, own, mask)
    return heads.EpsilonGreedyNodes(part.leaf, own, mask, epsilon)


def _mask(graph: Nodes, description: Description, port: Port | None) -> str | None:
    """The call's mask, or else the observation's, or else one row that allows everything."""
    held = ports.mask_leaves(description)

    def implied(graph: Nodes) -> str:
        if port and not held:
            return graph("Identity", np.ones((1, *port.shape), bool))
        columns = [graph.reshape(graph.cast(path, bool), -1, math.prod(leaf.shape)) for path, leaf in held.items()]
        return graph.joined(columns)

    if port is None:
        return implied(graph) if held else None
    return _given_or(graph, port, implied) if port.optional else MASK


def _allowing_some(graph: Nodes, part: ActionPart, mask: str) -> str:
    counts = graph.cast(mask, np.int32)
    allowed = [
        graph("ReduceSum", graph("Gather", counts, parts.columns, axis=1), np.array([2]), keepdims=0)
        for parts in heads.parts_by_size(choices(part.leaf)[0])
    ]
    fits = graph("Greater", graph.joined(allowed), np.int32(0))
    return guarded(graph, mask, fits, f"the mask allows no {part.path}")


def _epsilon(graph: Nodes, description: Description, port: Port | None) -> str | None:
    if port is None:
        return None
    epsilon = _given_or(graph, port, lambda graph: graph("Identity", np.array([description.epsilon], np.float64)))
    return guarded(graph, epsilon, within(graph, epsilon, 0.0, 1.0), f"{EPSILON} is not from 0 to 1")


def _uniform(graph: Nodes, port: Port) -> str:
    """It has no rows if the call asks for the greedy action."""
    given = _given(graph, port)

    def checked(graph: Nodes) -> str:
        numbers = guarded(graph, given, within(graph, given, 0.0, 1.0), f"{RANDOM} is not from 0 to 1")
        return graph("Max", numbers, _SMALLEST_UNIFORM)

    return graph.either(_has_rows(graph, given), checked, lambda _: given)


def _given(graph: Nodes, port: Port) -> str:
    """An optional input, with no rows if it was left out.

    JavaScript's onnxruntime lets no input be left out, so its callers pass one with no rows themselves.
    """
    return graph.either(
        graph("OptionalHasElement", port.name),
        lambda graph: graph("OptionalGetElement", port.name),
        lambda graph: graph("Identity", np.zeros((0, *port.shape), port.dtype)),
    )


def _given_or(graph: Nodes, port: Port, default: Callable[[Nodes], str]) -> str:
    given = _given(graph, port)
    return graph.either(_has_rows(graph, given), lambda _: given, default)


def _has_rows(graph: Nodes, tensor: str) -> str:
    return graph("Greater", graph("Size", tensor), np.array(0))


def _columns(graph: Nodes, tensor: str, columns: slice) -> str:
    return graph("Slice", tensor, np.array([columns.start]), np.array([columns.stop]), np.array([1]))
