"""A trained network's graph, written node by node: torch's exporter takes longer than training does."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from onnx import ModelProto, helper
from torch import Tensor

from actserve_trainer.onnx.nodes import Nodes, tensor_info

_OPSET, _IR_VERSION = 17, 8  # left to itself, onnx writes versions newer than onnxruntime reads

Ports = Mapping[str, tuple[Any, Sequence[int]]]
"""By name, the dtype and the shape of one row."""


class Weight(NamedTuple):
    """A constant that holds `tensor × scale + shift`, and so can be read back into the tensor."""

    tensor: Tensor
    scale: Tensor | float = 1.0
    shift: Tensor | float = 0.0


class Graph(Nodes):
    """Its constants may be tensors, or a `Weight`."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Weight] = {}

    def columns(self, x: str, start: int, stop: int, output: str = "") -> str:
        return self("Slice", x, [start], [stop], [1], output=output)

    def model(self, inputs: Ports, outputs: Ports) -> ModelProto:
        ports = [
            [tensor_info(name, dtype, ["N", *shape]) for name, (dtype, shape) in side.items()]
            for side in (inputs, outputs)
        ]
        return helper.make_model(
            helper.make_graph(self.nodes, "policy", ports[0], ports[1], self.constants),
            producer_name="actserve",
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )

    def _constant(self, value: Any) -> str:
        if not isinstance(value, Weight):
            return super()._constant(value.cpu() if torch.is_tensor(value) else value)
        name = self._constant(value.tensor.detach() * value.scale + value.shift)
        self.weights[name] = value
        return name
