"""Splitting episodes by one number in their first observation."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Array, Box, Space, leaves

MOST_SEGMENTS = 20
_MOST_NUMBERS = 10
"""A Box with more different values than this is split at its quartiles."""


class Segment(NamedTuple):
    name: str
    episodes: Array
    """A boolean for each episode: whether it is in the segment."""


class _Element(NamedTuple):
    leaf: int
    element: int
    spellings: list[str]


class Field:
    def __init__(
        self, name: str, space: Space, element_names: Sequence[str], categories: Mapping[str, Sequence[str]]
    ) -> None:
        """`name` is that of an entry or an element, or a place such as `stock[2]`, or `2` in a plain array."""
        self.name = name
        elements = _elements(space, element_names)
        found = next((element for element in elements if name in element.spellings), None)
        if found is None:
            known = listed([element.spellings[0] for element in elements])
            raise InvalidInput(f"`by=` names {brief(name)}, but the observation has {known}")
        self._leaf = found.leaf
        self._element = found.element
        self._is_number = isinstance(leaves(space)[found.leaf][1], Box)
        self._texts = next((categories[spelling] for spelling in found.spellings if spelling in categories), ())

    def values(self, observations: list[Array]) -> Array:
        leaf = observations[self._leaf]
        return leaf.reshape(len(leaf), math.prod(leaf.shape[1:]))[:, self._element].astype(np.float64)

    def segments(self, values: Array) -> list[Segment]:
        """A segment for each value, with the rarest merged if there are too many. Continuous values get quartile
        ranges.
        """
        seen, counts = np.unique(values, return_counts=True)
        if self._is_number and len(seen) > _MOST_NUMBERS:
            return _ranges(values)
        if len(seen) <= MOST_SEGMENTS:
            return [Segment(self._text(value), values == value) for value in seen]
        common = np.sort(seen[np.argsort(-counts, kind="stable")[: MOST_SEGMENTS - 1]])
        others = Segment(f"({len(seen) - len(common):,} others)", ~np.isin(values, common))
        return [*(Segment(self._text(value), values == value) for value in common), others]

    def _text(self, value: float) -> str:
        if 0 <= value < len(self._texts):
            return self._texts[int(value)] or "(empty)"
        return f"{value:.7g}" if self._is_number else f"{value:.0f}"


def _elements(space: Space, names: Sequence[str]) -> list[_Element]:
    elements: list[_Element] = []
    for number, (path, leaf) in enumerate(leaves(space)):
        size = math.prod(leaf.shape)
        for index in range(size):
            whole = f"{path}[{index}]" if size > 1 else path
            short = re.sub(r"^observation(?:\.|\[([0-9]+)\]$)", r"\1", whole)
            elements.append(_Element(number, index, [*names[len(elements) : len(elements) + 1], short, whole]))
    return elements


def _ranges(values: Array) -> list[Segment]:
    """The edges are rounded, so that a name says exactly what its range holds."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75], method="lower")
    digits = next((n for n in range(3, 8) if len({f"{q:.{n}g}" for q in quartiles}) == len(set(quartiles))), 8)
    edges = sorted({float(f"{quartile:.{digits}g}") for quartile in quartiles})
    names = [f"up to {edges[0]:.8g}", *(f"{a:.8g} to {b:.8g}" for a, b in pairwise(edges)), f"over {edges[-1]:.8g}"]
    indices = np.searchsorted(np.array(edges, np.float32), values.astype(np.float32))
    return [Segment(name, indices == index) for index, name in enumerate(names) if (indices == index).any()]
