"""ONNX nodes, written one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from actserve_policy.spaces import Array


class Nodes:
    """Collects nodes and their constants. The methods use only operators that are the same from opset 9 on."""

    def __init__(self, prefix: str = "") -> None:
        """`prefix` keeps their names apart from those of a graph that they are added to."""
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Adds a node and names its result. An input is the name of another result, or a constant."""
        output = output or f"{self._prefix}{operator}_{len(self.nodes)}"
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def cast(self, tensor: str, dtype: Any) -> str:
        return self("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, tensor: str, *shape: int, output: str = "") -> str:
        return self("Reshape", tensor, np.array(shape, np.int64), output=output)

    def joined(self, parts: Sequence[str]) -> str:
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=1)

    def one_hot(self, tensor: str, counts: Sequence[int], starts: Sequence[int]) -> str:
        """[N, elements] whole numbers as [N, sum(counts)] booleans."""
        repeated = self("Gather", self.cast(tensor, np.int64), np.repeat(range(len(counts)), counts), axis=1)
        return self("Equal", repeated, one_hot_columns(counts, starts))

    def either(self, condition: str, then: Callable[["Nodes"], str], otherwise: Callable[["Nodes"], str]) -> str:
        """One of two results. Each function adds the nodes of its own, and only those of the chosen one run."""
        branches: dict[str, Any] = {}
        for name, build in (("then_branch", then), ("else_branch", otherwise)):
            inner = Nodes(f"{self._prefix}{name}_{len(self.nodes)}/")
            result = onnx.ValueInfoProto(name=inner("Identity", build(inner)))
            branches[name] = helper.make_graph(inner.nodes, name, [], [result], inner.constants)
        return self("If", condition, **branches)

    def _constant(self, value: Any) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def one_hot_columns(counts: Sequence[int], starts: Sequence[int]) -> Array:
    """The value that each column of a one-hot code stands for."""
    return np.concatenate([np.arange(start, start + count) for count, start in zip(counts, starts, strict=True)])


def tensor_info(name: str, dtype: Any, shape: Sequence[int | str] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
