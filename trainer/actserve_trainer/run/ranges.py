"""The extremes that training saw, which a server compares live observations with."""

import math
from collections.abc import Iterable

import numpy as np

from actserve_policy.bundle.manifest import Range
from actserve_policy.spaces import Array, Leaf

MOST_ELEMENTS = 1024  # a larger leaf, such as an image, gets one range for all of its elements


def ranges_by_leaf(leaves: Iterable[tuple[str, Leaf]], lows: Array, highs: Array) -> dict[str, Range]:
    """`lows` and `highs` hold all the leaves' elements, flattened and end to end."""
    sizes = {path: math.prod(leaf.shape) for path, leaf in leaves}
    ends = np.cumsum(list(sizes.values()))[:-1]
    found = {}
    for path, low, high in zip(sizes, np.split(lows, ends), np.split(highs, ends), strict=False):
        if len(low) > MOST_ELEMENTS:
            low = low.min(keepdims=True)
            high = high.max(keepdims=True)
        if np.isfinite(low).all() and np.isfinite(high).all():
            found[path] = Range(low=low.tolist(), high=high.tolist())
    return found
