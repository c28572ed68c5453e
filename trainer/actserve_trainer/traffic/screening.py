"""Finds outliers, such as a caller's 1e9 for "unknown". A single one would outweigh all the other data."""

import math

import numpy as np
from pydantic import Field

from actserve_policy.description import Record
from actserve_policy.spaces import Array, Box, Space, leaves
from actserve_trainer.traffic.steps import Steps

_REWARD = "reward"
_LARGEST = 1e30  # networks add values up in float32
_DOUBLINGS = 7
"""A value's peers are the episodes whose largest value is at least 1/128 of it, to the nearest power of 2."""
_FEWEST_PEERS = 5
_SHARE_OUT_OF_BOUNDS = 0.05
_REMEMBERED_EPISODES = 200_000


class Sizes(Record):
    """How many recent episodes had their largest magnitude at each power of 2: of rewards, and of each Box."""

    counts: dict[str, dict[int, float]] = Field(default_factory=dict)


class Screen:
    """A value is wild if it is over a hundred times that of all but a few episodes.

    Large values that recur are the task's own, as a crash's penalty is, so they count from their fifth episode on.
    """

    def __init__(self, space: Space, sizes: Sizes | None = None) -> None:
        self._space = space
        self._counts = dict(sizes.counts) if sizes else {}
        self.example = ""
        """The latest wild value, in words."""

    @property
    def sizes(self) -> Sizes:
        return Sizes(counts=self._counts)

    def wild(self, steps: Steps) -> Array:
        """For each episode, whether it has a wild reward or observation."""
        wild = self._outliers(_REWARD, np.maximum.reduceat(np.abs(steps.rewards), steps.starts))
        parts = zip(leaves(self._space), steps.observations, steps.last_observations, strict=True)
        for (path, leaf), values, last in parts:
            if isinstance(leaf, Box) and leaf.dtype.itemsize > 1:
                largest = np.maximum(np.maximum.reduceat(_largest(values), steps.starts), _largest(last))
                wild |= self._outliers(path, largest, _bound(leaf))
        return wild

    def _outliers(self, name: str, magnitudes: Array, bound: float | None = None) -> Array:
        impossible = ~(magnitudes <= _LARGEST)
        judged = ~impossible & (magnitudes > 0)
        exponents = np.frexp(magnitudes[judged])[1]
        counts = self._count(name, exponents)
        known = np.array(sorted(counts), int)
        at_least = np.append(np.cumsum([counts[exponent] for exponent in known[::-1]])[::-1], 0)
        peers = at_least[np.searchsorted(known, exponents - _DOUBLINGS)]
        total = at_least[0]
        if total < _FEWEST_PEERS:  # too few to tell what is usual, so a value is doubted only if it is large and alone
            rare = (peers < 2) & (exponents > _DOUBLINGS)
        else:
            rare = peers < max(_FEWEST_PEERS, _SHARE_OUT_OF_BOUNDS * total if bound else 0)
        wild: Array = impossible.copy()
        wild[judged] = rare & (magnitudes[judged] > 2 * (bound or 0))
        if wild.any():
            self.example = f"{name} has a value of size {magnitudes[wild][-1]:.3g}"
        return wild

    def _count(self, name: str, exponents: Array) -> dict[int, float]:
        counts = dict(self._counts.get(name, {}))
        if sum(counts.values()) > _REMEMBERED_EPISODES:
            counts = {exponent: count / 2 for exponent, count in counts.items() if count >= 1}
        for exponent, count in zip(*np.unique(exponents, return_counts=True), strict=True):
            counts[int(exponent)] = counts.get(int(exponent), 0) + int(count)
        self._counts[name] = counts
        return counts


def _largest(values: Array) -> Array:
    """The largest magnitude in each row."""
    rows = values.reshape(len(values), math.prod(values.shape[1:]))
    largest: Array = np.maximum(rows.max(axis=1, initial=0).astype(float), -rows.min(axis=1, initial=0).astype(float))
    return largest


def _bound(leaf: Box) -> float | None:
    """The largest magnitude that the Box allows. None if it is huge, which environments use for "unbounded"."""
    bound = max(float(np.abs(side.astype(float)).max(initial=0)) for side in leaf.bounds())
    return bound if bound < 2**31 - 1 else None
