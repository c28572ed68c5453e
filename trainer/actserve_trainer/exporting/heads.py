"""`actserve_policy.heads` as ONNX nodes, for one leaf of an action. What those work out in float64, these do too."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.spaces import Array, Box, Leaf, choices
from actserve_trainer.onnx.nodes import Nodes

_LAST_AXIS = np.array([-1])


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class HeadNodes(ABC):
    leaf: Leaf
    outputs: list[Tensor]
    """This leaf's [N, width] columns of the model's outputs, as float32 or float64."""

    @abstractmethod
    def greedy(self, graph: Nodes) -> str:
        """The best action of each row, in the leaf's shape and dtype."""

    @abstractmethod
    def sample(self, graph: Nodes, uniform: str) -> str:
        """The action that these [N, count] numbers draw."""

    def _as_leaf(self, graph: Nodes, flat: str) -> str:
        return graph.reshape(graph.cast(flat, self.leaf.dtype), -1, *self.leaf.shape)


class _Parts(NamedTuple):
    """The parts of a discrete action that have one number of choices, so that they are decided together."""

    indices: Array
    """Their positions among all parts."""
    columns: Array
    """[parts, choices], in the scores and the mask."""


def parts_by_size(counts: tuple[int, ...]) -> list[_Parts]:
    firsts = np.cumsum((0, *counts[:-1]))
    groups = []
    for count in sorted(set(counts)):
        indices = np.flatnonzero(np.equal(counts, count))
        groups.append(_Parts(indices, firsts[indices, None] + np.arange(count)))
    return groups


@dataclass(frozen=True)
class _DiscreteNodes(HeadNodes):
    mask: str | None

    @abstractmethod
    def _probabilities(self, graph: Nodes, scores: str, parts: _Parts) -> str:
        """From masked scores, both [N, parts, choices] and float64."""

    def greedy(self, graph: Nodes) -> str:
        groups = parts_by_size(choices(self.leaf)[0])
        # Of equal scores, ArgMax takes the first, as numpy does.
        picks = [graph("ArgMax", self._masked(graph, parts), axis=2, keepdims=0) for parts in groups]
        return self._actions(graph, groups, picks)

    def sample(self, graph: Nodes, uniform: str) -> str:
        groups = parts_by_size(choices(self.leaf)[0])
        picks = []
        for parts in groups:
            scores = graph.cast(self._masked(graph, parts), np.float64)
            cumulative = graph("CumSum", self._probabilities(graph, scores, parts), np.array(2))
            total = graph("Gather", cumulative, np.array([parts.columns.shape[1] - 1]), axis=2)
            u = graph("Gather", uniform, parts.indices[:, None], axis=1)
            passed = graph.cast(graph("Less", cumulative, graph("Mul", u, total)), np.int64)
            picks.append(graph("ReduceSum", passed, _LAST_AXIS, keepdims=0))
        return self._actions(graph, groups, picks)

    def _masked(self, graph: Nodes, parts: _Parts) -> str:
        scores = self.outputs[0]
        values = graph("Gather", scores.name, parts.columns, axis=1)
        if self.mask is None:
            return values
        return graph("Where", graph("Gather", self.mask, parts.columns, axis=1), values, scores.dtype.type(-np.inf))

    def _actions(self, graph: Nodes, groups: list[_Parts], picks: list[str]) -> str:
        order = np.argsort(np.concatenate([parts.indices for parts in groups]))
        ordered = graph("Gather", graph.joined(picks), order, axis=1)
        return self._as_leaf(graph, graph("Add", ordered, np.array(choices(self.leaf)[1])))


@dataclass(frozen=True)
class EpsilonGreedyNodes(_DiscreteNodes):
    epsilon: str
    """One float64 for all rows, or one for each."""

    def _probabilities(self, graph: Nodes, scores: str, parts: _Parts) -> str:
        """p(a) = (1 - ε) [a is greedy] + ε / allowed actions."""
        epsilon = graph.reshape(self.epsilon, -1, 1, 1)
        allowed = graph.cast(graph("Greater", scores, -np.inf), np.float64)
        exploring = graph("Mul", allowed, graph("Div", epsilon, graph("ReduceSum", allowed, _LAST_AXIS)))
        is_greedy = graph("Equal", graph("ArgMax", scores, axis=2), np.arange(parts.columns.shape[1]))
        return graph("Add", exploring, graph("Mul", graph.cast(is_greedy, np.float64), graph("Sub", 1.0, epsilon)))


class CategoricalNodes(_DiscreteNodes):
    def _probabilities(self, graph: Nodes, scores: str, parts: _Parts) -> str:
        highest = graph("GatherElements", scores, graph("ArgMax", scores, axis=2), axis=2)
        weights = graph("Exp", graph("Sub", scores, highest))
        return graph("Div", weights, graph("ReduceSum", weights, _LAST_AXIS))


class InverseGapNodes(_DiscreteNodes):
    def _probabilities(self, graph: Nodes, scores: str, parts: _Parts) -> str:
        """p(a) = 1 / (allowed actions + the best score - a's), and the best action takes the rest."""
        best = graph("ArgMax", scores, axis=2)
        allowed = graph("ReduceSum", graph.cast(graph("Greater", scores, -np.inf), np.float64), _LAST_AXIS)
        gaps = graph("Sub", graph("GatherElements", scores, best, axis=2), scores)
        probabilities = graph("Div", 1.0, graph("Add", allowed, gaps))
        rest = graph("Sub", 1.0, graph("ReduceSum", probabilities, _LAST_AXIS))
        is_best = graph.cast(graph("Equal", best, np.arange(parts.columns.shape[1])), np.float64)
        return graph("Add", probabilities, graph("Mul", is_best, rest))


class DeterministicNodes(HeadNodes):
    leaf: Box

    def greedy(self, graph: Nodes) -> str:
        return self._action(graph, self.outputs[0])

    def sample(self, graph: Nodes, uniform: str) -> str:
        return self.greedy(graph)

    def _action(self, graph: Nodes, x: Tensor) -> str:
        """`Box.fitted`. Round takes a half to the even neighbour, as numpy does."""
        whole = self.leaf.dtype.kind != "f"
        dtype = np.float64 if whole else np.promote_types(x.dtype, self.leaf.dtype)
        values = graph.cast(x.name, dtype)
        if whole:
            values = graph("Round", values)
        low, high = (self.leaf.fitted(np.full(self.leaf.shape, end)).ravel().astype(dtype) for end in (-np.inf, np.inf))
        return self._as_leaf(graph, graph("Min", graph("Max", values, low), high))


class ClippedGaussianNodes(DeterministicNodes):
    def sample(self, graph: Nodes, uniform: str) -> str:
        """x = mean + σ z, with z_i = sqrt(-2 ln u_2i) cos(2π u_2i+1)."""
        pairs = np.arange(2 * math.prod(self.leaf.shape)).reshape(-1, 2)
        first, second = (graph("Gather", uniform, columns, axis=1) for columns in pairs.T)
        radius = graph("Sqrt", graph("Mul", graph("Log", first), -2.0))
        # onnxruntime 1.22 has no float64 cosine.
        cosine = graph("Sin", graph("Mul", graph("Sub", 0.25, second), 2 * math.pi))
        mean, log_std = (graph.cast(output.name, np.float64) for output in self.outputs)
        x = graph("Add", mean, graph("Mul", graph("Exp", log_std), graph("Mul", radius, cosine)))
        return self._action(graph, Tensor(x, np.dtype(np.float64)))


class SquashedGaussianNodes(ClippedGaussianNodes):
    def _action(self, graph: Nodes, x: Tensor) -> str:
        """a = low + (tanh x + 1) (high - low) / 2."""
        low, high = (bound.ravel() for bound in self.leaf.bounds())
        squashed = graph("Tanh", graph.cast(x.name, np.float64))
        scaled = graph("Add", low, graph("Mul", graph("Add", squashed, 1.0), (high - low) / 2))
        return super()._action(graph, Tensor(scaled, np.dtype(np.float64)))
