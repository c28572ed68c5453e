"""How a network sees an observation space: as a row of numbers, and then each image apart.

A row has every element that is no pixel, end to end, with each discrete one counted from 0.
"""

import math
from typing import NamedTuple

import numpy as np

from actserve_policy.spaces import Array, Box, Leaf, Space, choices, leaves
from actserve_trainer.settings.networks import NetworkSettings

SMALLEST_IMAGE = 16
CELL_BITS = 3


class Image(NamedTuple):
    leaf: int
    shape: tuple[int, int, int]
    """Channels, height and width. The frames of a stack count as channels."""
    channels_last: bool
    brightest: float


def _image(index: int, leaf: Leaf, stacks: bool) -> Image | None:
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8 and 2 <= len(leaf.shape) <= (4 if stacks else 3)):
        return None
    frames, first, middle, last = (1, 1, *leaf.shape)[-4:]
    channels_last = last <= first
    channels, height, width = (last, first, middle) if channels_last else (first, middle, last)
    if min(height, width) < SMALLEST_IMAGE:
        return None
    return Image(index, (frames * channels, height, width), channels_last, max(*leaf.high, 1))


class ObservationLayout:
    def __init__(self, space: Space, settings: NetworkSettings) -> None:
        self.leaves = leaves(space)
        self.images: list[Image] = []
        self.in_rows: list[int] = []
        """The leaves that make up a row."""
        self._grids: list[bool] = []
        for index, (_, leaf) in enumerate(self.leaves):
            image = _image(index, leaf, settings.convolve_stacks)
            if image and settings.convolve:
                self.images.append(image)
                continue
            self.in_rows.append(index)
            is_grid = isinstance(leaf, Box) and leaf.dtype.kind in "iu" and len(leaf.shape) > 1 and not image
            self._grids.append(is_grid and settings.cell_bits and not settings.encoder)
        self._sizes = [math.prod(leaf.shape) for _, leaf in self.row_leaves]
        self.elements = sum(self._sizes)
        self.features = 0
        """How wide a row is once it is encoded."""
        for (_, leaf), size, is_grid in zip(self.row_leaves, self._sizes, self._grids, strict=True):
            self.features += sum(choices(leaf)[0]) or size * (1 + CELL_BITS * is_grid)

    @property
    def row_leaves(self) -> list[tuple[str, Leaf]]:
        return [self.leaves[index] for index in self.in_rows]

    @property
    def cells(self) -> Array:
        """The elements of a row that are cells of a grid."""
        return np.flatnonzero(np.repeat(self._grids, self._sizes))

    @property
    def counts(self) -> Array:
        """How many values each element of a row has, or 0 for a Box's."""
        parts = [choices(leaf)[0] or [0] * math.prod(leaf.shape) for _, leaf in self.row_leaves]
        return np.concatenate([[], *parts]).astype(np.int64)

    @property
    def starts(self) -> Array:
        """The lowest value of each element of a row, or 0 for a Box's."""
        parts = [choices(leaf)[1] or [0] * math.prod(leaf.shape) for _, leaf in self.row_leaves]
        return np.concatenate([[], *parts]).astype(np.int64)

    @property
    def needs_float64(self) -> bool:
        """Whether float32 could round a row's changes away, where they are small beside its offset."""
        boxes = [leaf.dtype for _, leaf in self.row_leaves if isinstance(leaf, Box)]
        return not all(np.can_cast(dtype, np.float32) for dtype in boxes)
