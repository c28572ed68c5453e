"""Cuts a graph just before it chooses its action, so that the server can draw with a caller's seed and mask."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Discrete, MultiDiscrete, Space, choices, mask_size
from actserve_trainer.importing.conversion import CERTAIN, ImportOptions, OutputKind
from actserve_trainer.importing.given_spaces import mismatch
from actserve_trainer.importing.networks.composite import continuous_part
from actserve_trainer.importing.networks.onnx_files import OnnxFile
from actserve_trainer.onnx.graphs import attribute, clip_bounds, origin, scalar
from actserve_trainer.onnx.nodes import Nodes

_UNIT = (-1,), (1,)


@dataclass(frozen=True)
class DiscreteDraw:
    """A discrete action: a tensor of logits for each part, or of scores if the graph takes the best."""

    parts: list[str]
    drawn: bool

    def expose(self, file: OnnxFile, given: ImportOptions) -> ImportOptions:
        """Adds the outputs to the file, and gives the options that import them."""
        parts_scores = file.evaluate(self.parts)
        if any(values.squeeze().ndim > 1 for values in parts_scores):
            raise InvalidInput(
                f"{file.path} chooses several parts of its action in one operator. Export their logits end to end"
                " instead, and give the parts' sizes as a MultiDiscrete in `action_space=`"
            )
        counts = [values.size for values in parts_scores]
        own: Space = MultiDiscrete.of(counts) if counts[1:] else Discrete(counts[0])
        if given.action_space and list(choices(given.action_space)[0]) != counts:
            raise mismatch("action", own, "the network", given.action_space)
        graph = Nodes("cut/discrete/")
        parts = [graph.reshape(part, -1, count) for part, count in zip(self.parts, counts, strict=True)]
        scores = graph.cast(graph("Concat", *parts, axis=1), np.float32)
        as_they_are = self.drawn or given.output in ("logits", "q_values")
        scores = scores if as_they_are else graph("Mul", scores, np.float32(CERTAIN))
        file.extend(graph, [scores])
        output: Literal["q_values", "logits"] = "q_values" if given.output == "q_values" else "logits"
        return replace(given, output=output, graph_outputs=[scores], action_space=given.action_space or own)


@dataclass(frozen=True)
class GaussianDraw:
    """action = scale clip(mean + std z, low, high), or scale tanh(mean + std z)."""

    mean: str
    std: str
    scale: float
    bounds: tuple[float, float]
    squashed: bool

    def expose(self, file: OnnxFile, given: ImportOptions) -> ImportOptions:
        size = file.evaluate([self.mean])[0].size
        own = Box.of(self.scale * self.bounds[0], self.scale * self.bounds[1], (size,))
        space = given.action_space or own
        kind = self._kind(own, space, given.output)
        graph = Nodes("cut/continuous/")
        scale = np.float32(1 if self.squashed else self.scale)
        outputs = [graph("Mul", graph.cast(tensor, np.float32), scale) for tensor in (self.mean, self.std)]
        file.extend(graph, outputs)
        return replace(given, output=kind, spread="std", graph_outputs=outputs, action_space=space)

    def _kind(self, own: Box, space: Space, asked: OutputKind | None) -> OutputKind:
        """`own` has the bounds that the graph clips or squashes to.

        If it does neither, only the user knows the scale.
        """
        box = None if mask_size(space) else continuous_part(space)
        same = box is not None and (box.low, box.high) == (own.low, own.high)
        unbounded = np.isinf(self.bounds).all()
        if self.squashed:
            if same or asked in ("normalized_action", "squashed_gaussian"):
                return "squashed_gaussian"
        elif asked in ("normalized_action", "normalized_gaussian") and (unbounded or (own.low, own.high) == _UNIT):
            return "normalized_gaussian"
        elif same or (unbounded and asked in ("action", "raw_gaussian")):
            return "raw_gaussian"
        elif unbounded:
            return "gaussian"
        raise mismatch("action", own, "the network", space)


def find_draw(graph: onnx.GraphProto, action: str) -> DiscreteDraw | GaussianDraw | None:
    nodes = [origin(graph, part) for part in _parts(graph, action)]
    if all(node.op_type == "Multinomial" and attribute(node, "sample_size", 1) == 1 for node in nodes):
        return DiscreteDraw([_logits(graph, node.input[0]) for node in nodes], drawn=True)
    if all(node.op_type == "ArgMax" and not attribute(node, "select_last_index", 0) for node in nodes):
        return DiscreteDraw([_logits(graph, node.input[0]) for node in nodes], drawn=False)
    return _gaussian(graph, nodes[0]) if len(nodes) == 1 else None


def from_log_probabilities(graph: onnx.GraphProto, output: str) -> DiscreteDraw:
    return DiscreteDraw([_logits(graph, part) for part in _parts(graph, output)], drawn=True)


def _parts(graph: onnx.GraphProto, name: str) -> list[str]:
    node = origin(graph, name)
    return [part for inner in node.input for part in _parts(graph, inner)] if node.op_type == "Concat" else [name]


def _logits(graph: onnx.GraphProto, name: str) -> str:
    """The x of log(softmax(x) + ε). ε makes all unlikely actions look alike, and a mask may leave only those."""
    node = origin(graph, name)
    if node.op_type == "Log":
        node = origin(graph, node.input[0])
        if node.op_type == "Add" and 0 <= (scalar(graph, node.input[1]) or -1) < 1e-5:
            node = origin(graph, node.input[0])
        return _logits(graph, node.input[0]) if node.op_type == "Softmax" else name
    return str(node.input[0]) if node.op_type == "LogSoftmax" else name


def _gaussian(graph: onnx.GraphProto, node: onnx.NodeProto) -> GaussianDraw | None:
    scale = 1.0
    bounds = (-np.inf, np.inf)
    if node.op_type in ("Mul", "Div") and (factor := scalar(graph, node.input[1]) or 0) > 0:
        scale = factor if node.op_type == "Mul" else 1 / factor
        node = origin(graph, node.input[0])
    squashed = node.op_type == "Tanh"
    if squashed or node.op_type == "Clip":
        limits = (-1.0, 1.0) if squashed else clip_bounds(graph, node)
        if limits is None:
            return None
        bounds = limits
        node = origin(graph, node.input[0])
    for mean, noise in (node.input, node.input[::-1]) if node.op_type == "Add" else ():
        product = origin(graph, noise)
        for z, std in (product.input, product.input[::-1]) if product.op_type == "Mul" else ():
            draw = origin(graph, z)
            standard = (attribute(draw, "mean", 0), attribute(draw, "scale", 1)) == (0, 1)
            if draw.op_type in ("RandomNormal", "RandomNormalLike") and standard:
                return GaussianDraw(mean=mean, std=std, scale=scale, bounds=bounds, squashed=squashed)
    return None
