"""Nodes that make a run fail on what the server refuses, where the graph would otherwise give some action."""

from typing import Any

import numpy as np

from actserve_policy.actions import limits
from actserve_policy.spaces import Box, Leaf
from actserve_trainer.onnx.nodes import Nodes

_FLOAT32_MAX = np.finfo(np.float32).max


def guarded(graph: Nodes, tensor: str, fits: str, problem: str) -> str:
    """The tensor as it is, if all of `fits` is true.

    ONNX has no assertion. But an index past the end is an error, and onnxruntime's message names the node.
    """
    index = graph("ReduceMax", graph.cast(graph("Not", fits), np.int32), keepdims=0)
    return graph("Gather", graph("Unsqueeze", tensor, np.array([0])), index, name=problem)


def within(graph: Nodes, tensor: str, low: Any, high: Any) -> str:
    """False for NaN too. The bounds have the tensor's dtype."""
    return graph("And", graph("GreaterOrEqual", tensor, low), graph("LessOrEqual", tensor, high))


def checked_leaf(graph: Nodes, path: str, leaf: Leaf) -> str:
    """As on the server, a Box's own bounds are no limit."""
    if not isinstance(leaf, Box):
        fits = within(graph, graph.cast(path, np.int64), *limits(leaf))
        return guarded(graph, path, fits, f"{path} is outside its space ({leaf})")
    if leaf.dtype.kind != "f":
        return path
    fits = within(graph, graph.cast(path, np.float32), -_FLOAT32_MAX, _FLOAT32_MAX)
    return guarded(graph, path, fits, f"{path} is not finite")
