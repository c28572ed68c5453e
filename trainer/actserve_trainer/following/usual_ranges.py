"""The observation ranges in a follower's versions, which the server's drift metric uses.

They must not widen to follow the very drift that the metric should show.
"""

import logging
from collections.abc import Mapping

import numpy as np

from actserve_policy.bundle.manifest import Range
from actserve_policy.inputs import is_mask_path
from actserve_policy.spaces import Array, Box, Space, leaves
from actserve_trainer.run.ranges import MOST_ELEMENTS
from actserve_trainer.traffic.steps import Steps

_BLOCK_EPISODES = 30
_BLOCK_STEPS = 200

logger = logging.getLogger(__name__)


class UsualRanges:
    """Ranges grow as the policy finds new states, a block of episodes at a time.

    A block that exceeds an element's range by more than its width is ignored for that element, nearby values included.
    Otherwise data in the wrong unit would widen the range little by little.
    """

    def __init__(self, space: Space, earlier: Mapping[str, Range]) -> None:
        self._leaves = list(leaves(space))
        self._usual = {path: np.array(np.broadcast_arrays(seen.low, seen.high)) for path, seen in earlier.items()}
        """[2, elements] lows and highs."""
        self._block: dict[str, Array] = {}
        self._episodes = 0
        self._steps = 0
        self._drifted: set[str] = set()

    @property
    def ranges(self) -> dict[str, Range]:
        return {path: Range(low=low.tolist(), high=high.tolist()) for path, (low, high) in self._usual.items()}

    def add(self, steps: Steps) -> None:
        first = 0
        while first < len(steps.ends):
            enough_steps = int(np.searchsorted(steps.ends, steps.starts[first] + _BLOCK_STEPS - self._steps - 1))
            last = max(first + _BLOCK_EPISODES - self._episodes - 1, enough_steps, first)
            rows = slice(steps.starts[first], steps.ends[min(last, len(steps.ends) - 1)] + 1)
            self._note([values[rows] for values in steps.observations])
            if last < len(steps.ends):
                self._end_block()
            else:
                self._episodes += len(steps.ends) - first
                self._steps += rows.stop - rows.start
            first = last + 1

    def _note(self, observations: list[Array]) -> None:
        for (path, _), values in zip(self._leaves, observations, strict=True):
            if values.size and not is_mask_path(path):
                rows = values.reshape(-1, values[0].size if values[0].size <= MOST_ELEMENTS else 1)
                extremes = np.array([rows.min(axis=0), rows.max(axis=0)], float)
                self._block[path] = _spanning(extremes, self._block.get(path, extremes))

    def _end_block(self) -> None:
        for path, leaf in self._leaves:
            if (block := self._block.get(path)) is None:
                continue
            usual = self._usual.get(path, block)
            low, high = usual
            width = np.where((high > low) & isinstance(leaf, Box), high - low, np.inf)
            drifted = (block[0] < low - width) | (block[1] > high + width)
            self._usual[path] = np.where(drifted, usual, _spanning(usual, block))
            if drifted.any() and path not in self._drifted:
                self._drifted.add(path)
                logger.warning(
                    "element %d of %s is far outside its usual range, which new versions keep: have callers changed?",
                    drifted.argmax(),
                    path,
                )
        self._block = {}
        self._episodes = 0
        self._steps = 0


def _spanning(one: Array, other: Array) -> Array:
    return np.array([np.minimum(one[0], other[0]), np.maximum(one[1], other[1])])
