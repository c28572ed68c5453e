"""The extremes that training saw, which a server compares live observations with."""

import math

import numpy as np

from actserve_policy.manifest import Range
from actserve_policy.spaces import Array, Space, leaves

_MOST_ELEMENTS = 1024  # a larger leaf, such as an image, gets one range for all of its elements


class RangeTracker:
    """`low` and `high` hold all the leaves' elements, flattened and end to end."""

    def __init__(self, space: Space) -> None:
        self._sizes = {path: math.prod(leaf.shape) for path, leaf in leaves(space)}
        self.low = np.full(sum(self._sizes.values()), np.inf)
        self.high = -self.low

    def update(self, observations: list[Array]) -> None:
        """Takes the [N, ...] leaves of a batch of raw observations."""
        rows = [leaf.reshape(len(leaf), -1) for leaf in observations]
        np.minimum(self.low, np.concatenate([leaf.min(axis=0) for leaf in rows]), out=self.low)
        np.maximum(self.high, np.concatenate([leaf.max(axis=0) for leaf in rows]), out=self.high)

    def ranges(self) -> dict[str, Range]:
        ends = np.cumsum(list(self._sizes.values()))[:-1]
        found = {}
        for path, low, high in zip(self._sizes, np.split(self.low, ends), np.split(self.high, ends), strict=True):
            if len(low) > _MOST_ELEMENTS:
                low, high = low.min(keepdims=True), high.max(keepdims=True)
            if np.isfinite(low).all() and np.isfinite(high).all():
                found[path] = Range(low=low.tolist(), high=high.tolist())
        return found
