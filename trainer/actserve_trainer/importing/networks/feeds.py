"""How the leaves of an observation become the inputs of a network that was made elsewhere."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Array, Discrete, Leaf, MultiDiscrete, Space, Tuple, choices, leaves
from actserve_trainer.onnx.nodes import Nodes, one_hot_columns


class GraphInput(NamedTuple):
    """An input as a graph declares it. An axis of any length is None, and so is a shape that is not declared."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] | None

    @property
    def batched(self) -> bool:
        return self.shape is None or self.shape[:1] in ((None,), (1,))

    def zeros(self) -> Array:
        """For one observation."""
        return np.zeros([size or 1 for size in (self.shape if self.shape is not None else (1,))], self.dtype)

    def __str__(self) -> str:
        return f"{brief(self.name)} of shape [{', '.join(str(size or 'N') for size in self.shape or ())}]"


@dataclass(frozen=True)
class Feed:
    """One input: some leaves end to end, cast and reshaped."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    """Starts with -1 if the input has a batch axis."""
    parts: dict[int, Leaf]
    """By their index among the observation's leaves."""
    one_hot: bool
    """Whether Discrete and MultiDiscrete leaves are coded as `gymnasium.spaces.flatten` does it."""

    def values(self, observations: list[Array]) -> Array:
        columns = []
        for i, leaf in self.parts.items():
            column = observations[i].reshape(len(observations[i]), -1)
            if self.one_hot and is_categorical(leaf):
                column = np.repeat(column, choices(leaf)[0], axis=1) == one_hot_columns(*choices(leaf))
            columns.append(column.astype(self.dtype))
        return np.hstack(columns).reshape(self.shape)

    def build(self, graph: Nodes, observations: Sequence[str], name: str) -> None:
        """The same as `values`, in ONNX."""
        columns = []
        for i, leaf in self.parts.items():
            column = graph.reshape(observations[i], -1, math.prod(leaf.shape))
            if self.one_hot and is_categorical(leaf):
                column = graph.one_hot(column, *choices(leaf))
            columns.append(graph.cast(column, self.dtype))
        graph.reshape(graph.joined(columns), *self.shape, output=name)


def is_categorical(leaf: Leaf) -> bool:
    return isinstance(leaf, Discrete | MultiDiscrete)


def width(parts: dict[int, Leaf], one_hot: bool) -> int:
    return sum(sum(choices(p)[0]) if one_hot and is_categorical(p) else math.prod(p.shape) for p in parts.values())


def entry_names(space: Space) -> list[str]:
    return [path.removeprefix("observation").removeprefix(".") for path, _ in leaves(space)]


def takes_whole(port: GraphInput, space: Space) -> bool:
    return _fitting(port, {i: leaf for i, (_, leaf) in enumerate(leaves(space))}) is not None


def plan_feeds(ports: Sequence[GraphInput], space: Space, order: Sequence[str]) -> list[Feed]:
    """A single input takes the whole observation. Several take a leaf each: by `order`, or else by name or shape."""
    parts = {i: leaf for i, (_, leaf) in enumerate(leaves(space))}
    names = entry_names(space)
    if order:
        if len(order) != len(ports) or not set(order) <= set(names):
            raise InvalidInput(
                f"`graph_inputs=` must name one of {listed(names)} for each input of {listed(ports)}, in that order"
            )
        options = [[names.index(name)] for name in order]
    elif len(ports) == 1 and (ports[0].name not in names or takes_whole(ports[0], space)):
        return [_feed(ports[0], parts, space)]
    elif all(port.name in names for port in ports):
        options = [[names.index(port.name)] for port in ports]
    elif len(ports) != len(parts):
        raise InvalidInput(
            f"the network has {len(ports)} inputs ({listed(ports)}), but the observation has {len(parts)} part(s)."
            " Each input must be the observation, its mask or its state. If one is a recurrent state, name it and the"
            " output with its next value: `graph_state=INPUT=OUTPUT`"
        )
    elif isinstance(space, Tuple):
        options = [[i] for i in parts]
    else:
        options = [[i for i in parts if _fitting(port, {i: parts[i]})] for port in ports]
        if sorted(options) != [[i] for i in parts]:
            raise InvalidInput(
                f"neither names nor shapes tell which of {listed(names)} goes to each of the inputs {listed(ports)}:"
                " list them in the inputs' order with `graph_inputs=`"
            )
    return [_feed(port, {i: parts[i]}, parts[i]) for port, (i,) in zip(ports, options, strict=True)]


def _feed(port: GraphInput, parts: dict[int, Leaf], space: Space) -> Feed:
    feed = _fitting(port, parts)
    if feed is None:
        batch = "" if port.batched else ". Its first axis, if that is the batch, must have any length or length 1"
        raise InvalidInput(
            f"the network's input {port} does not fit the observation ({space}){batch}."
            " Give the space that it was trained on"
        )
    if port.dtype.kind != "f" and any(leaf.dtype.kind == "f" for leaf in parts.values()):
        raise InvalidInput(f"the network's input {port} takes {port.dtype}, but the observation ({space}) has floats")
    return feed


def _fitting(port: GraphInput, parts: dict[int, Leaf]) -> Feed | None:
    """Only axes of length 1 may come or go, or all be flattened: equal sizes alone could hide a transposed image."""
    declared = None if port.shape is None else port.shape[port.batched :]
    own = [(leaf.shape, False) for leaf in parts.values() if len(parts) == 1]
    for shape, one_hot in [*own, ((width(parts, False),), False), ((width(parts, True),), True)]:
        row = shape if declared is None else tuple(size or 0 for size in declared)
        if declared is not None and len(declared) == len(shape):
            row = tuple(size or fitting for size, fitting in zip(declared, shape, strict=True))
        if [size for size in row if size != 1] == [size for size in shape if size != 1]:
            return Feed(port.name, port.dtype, (-1, *row) if port.batched else row, parts, one_hot)
    return None
