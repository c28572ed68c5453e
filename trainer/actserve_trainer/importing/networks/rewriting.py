"""Wraps a graph, so that it takes a batch of raw observations and states, and gives a bundle's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from actserve_policy.description import OUTPUT_NAMES
from actserve_policy.spaces import Space, leaves
from actserve_trainer.importing.networks.composite import Meanings
from actserve_trainer.importing.networks.feeds import Feed, GraphInput
from actserve_trainer.importing.networks.memories import Memory
from actserve_trainer.onnx.graphs import constants, needed, prefixed
from actserve_trainer.onnx.nodes import Nodes, tensor_info

_SOURCE = "source/"  # keeps the source's names apart from the new ones


@dataclass(frozen=True)
class Rewriting:
    original: onnx.ModelProto
    space: Space
    feeds: Sequence[Feed]
    memories: Sequence[Memory]
    mask: GraphInput | None
    meaning: Meanings
    sizes: Mapping[str, int]
    """Of the outputs that the meaning uses."""

    def model(self, batch_axis: int | None) -> onnx.ModelProto:
        """`batch_axis` is that of the memories. With None, a loop passes the source one row at a time."""
        source = prefixed(self.original.graph, _SOURCE)
        used = [_SOURCE + name for name in self.meaning.sources]
        nodes, read = needed(source, used + [_SOURCE + memory.output for memory in self.memories])
        state = [memory.tensor(place) for place, memory in enumerate(self.memories)]
        taken = [(path, leaf.dtype, leaf.shape) for path, leaf in leaves(self.space)]
        taken += [(tensor.input_name, np.dtype(tensor.dtype), tensor.shape) for tensor in state]
        widths = zip(OUTPUT_NAMES[self.meaning.output], self.meaning.widths, strict=True)
        gives = [(name, "float32", width) for name, width in widths]
        gives += [(tensor.output_name, tensor.dtype, tensor.shape[0]) for tensor in state]
        inputs = [tensor_info(name, dtype, ["N", *shape]) for name, dtype, shape in taken]
        rows = [tensor_info(f"row/{name}", dtype, shape) for name, dtype, shape in taken]

        graph = Nodes()
        self._build_inputs(graph, [info.name for info in (rows if batch_axis is None else inputs)], batch_axis)
        first_axes = [axis.dim_value for info in source.input for axis in info.type.tensor_type.shape.dim[:1]]
        if 1 in first_axes and batch_axis is not None:
            _free_batch_axis(graph, nodes, source)
        graph.nodes += nodes
        results = self.meaning.build(graph, _SOURCE, self.sizes)
        results += [memory.build_output(graph, _SOURCE + memory.output, batch_axis) for memory in self.memories]
        if batch_axis is None:
            ends = [tensor_info(name, dtype, None) for name, (_, dtype, _) in zip(results, gives, strict=True)]
            body = helper.make_graph(graph.nodes, "row", rows, ends)
            results = [f"rows/{name}" for name in results]
            names = [info.name for info in inputs]
            graph.nodes = [helper.make_node("Scan", names, results, body=body, num_scan_inputs=len(rows))]
        outputs = [
            tensor_info(graph.reshape(result, -1, width, output=name), dtype, ["N", width])
            for (name, dtype, width), result in zip(gives, results, strict=True)
        ]
        weights = [tensor for tensor in source.initializer if tensor.name in read]
        whole = helper.make_graph(graph.nodes, "policy", inputs, outputs, weights + graph.constants)
        return helper.make_model(whole, opset_imports=self.original.opset_import, functions=self.original.functions)

    def _build_inputs(self, graph: Nodes, names: Sequence[str], batch_axis: int | None) -> None:
        for feed in self.feeds:
            feed.build(graph, names, _SOURCE + feed.name)
        for memory, flat in zip(self.memories, names[len(names) - len(self.memories) :], strict=True):
            memory.build_input(graph, flat, _SOURCE + memory.input, batch_axis)
        if self.mask:
            ones = np.ones_like(self.mask.zeros())
            shape: str | np.ndarray = np.array(ones.shape)
            if batch_axis is not None:
                rows = graph("Gather", graph("Shape", names[0]), np.array([0]))
                shape = graph("Concat", rows, np.array(ones.shape[1:], np.int64), axis=0)
            graph("Expand", ones, shape, output=_SOURCE + self.mask.name)


def _free_batch_axis(graph: Nodes, nodes: Sequence[onnx.NodeProto], source: onnx.GraphProto) -> None:
    """Tracing a batch of one leaves reshapes to [1, ...]. A 0 there keeps the input's first axis instead."""
    known = constants(source)
    for node in nodes:
        if node.op_type == "Reshape" and node.input[1] in known:
            shape = onnx.numpy_helper.to_array(known[node.input[1]])
            if shape[:1].tolist() == [1]:
                node.input[1] = graph("Identity", np.array([0, *shape[1:]]))
                node.ClearField("attribute")  # allowzero
