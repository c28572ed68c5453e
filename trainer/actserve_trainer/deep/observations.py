"""How the learner holds a batch of observations: as rows of numbers, and then each image apart.

A row has every element that is no pixel, as float32 and end to end, with each discrete one counted from 0.
An image is [N, channels, height, width], and stays uint8.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from actserve_policy.bundle.manifest import Range
from actserve_policy.spaces import Box, Leaf, Space, choices, leaves
from actserve_trainer.run.ranges import ranges_by_leaf
from actserve_trainer.settings.networks import DeepSettings

Observations: TypeAlias = list[Tensor]

SMALLEST_IMAGE = 16
CELL_BITS = 3


class Image(NamedTuple):
    leaf: int
    shape: tuple[int, int, int]
    """Channels, height and width."""
    channels_last: bool


def _image(index: int, leaf: Leaf) -> Image | None:
    if not (isinstance(leaf, Box) and leaf.dtype == np.uint8 and len(leaf.shape) in (2, 3)):
        return None
    first, middle, last = leaf.shape if len(leaf.shape) == 3 else (1, *leaf.shape)
    image = Image(index, (last, first, middle), True) if last <= first else Image(index, (first, middle, last), False)
    return image if min(image.shape[1:]) >= SMALLEST_IMAGE else None


def _is_grid(leaf: Leaf) -> bool:
    return isinstance(leaf, Box) and leaf.dtype.kind in "iu" and len(leaf.shape) > 1 and not _image(0, leaf)


class ObservationLayout:
    def __init__(self, space: Space, settings: DeepSettings) -> None:
        self.leaves = leaves(space)
        images = (_image(i, leaf) for i, (_, leaf) in enumerate(self.leaves))
        self.images = [image for image in images if image and settings.convolve]
        self.in_rows = sorted(set(range(len(self.leaves))) - {image.leaf for image in self.images})
        """The leaves that make up a row."""
        self.row_leaves = dict(self.leaves[i] for i in self.in_rows)
        self.elements = sum(math.prod(leaf.shape) for leaf in self.row_leaves.values())
        self._grids = [settings.cell_bits and _is_grid(leaf) for leaf in self.row_leaves.values()]
        self.features = sum(
            sum(choices(leaf)[0]) or math.prod(leaf.shape) * (1 + CELL_BITS * is_grid)
            for leaf, is_grid in zip(self.row_leaves.values(), self._grids, strict=True)
        )
        """How wide a row is once it is encoded."""

    def cells(self) -> np.ndarray:
        """The elements of a row that are cells of a grid."""
        return np.flatnonzero(np.repeat(self._grids, [math.prod(leaf.shape) for leaf in self.row_leaves.values()]))

    def per_element(self, which: int) -> np.ndarray:
        """The count (0) or the start (1) of each element of a row, which is 0 for those of a Box."""
        parts = [choices(leaf)[which] or [0] * math.prod(leaf.shape) for leaf in self.row_leaves.values()]
        return np.concatenate([[], *parts]).astype(np.int64)


class Packer:
    """Packs the leaves of a batch, and keeps the extremes of the rows that it is shown."""

    def __init__(self, layout: ObservationLayout, device: torch.device) -> None:
        self._layout = layout
        self._starts = [
            (i, torch.tensor(starts, device=device) if any(starts := choices(layout.leaves[i][1])[1]) else None)
            for i in layout.in_rows
        ]
        self._low = torch.full((layout.elements,), math.inf, device=device)
        self._high = -self._low

    def __call__(self, parts: Sequence[Tensor]) -> Observations:
        columns = []
        for i, start in self._starts:
            flat = parts[i] if parts[i].ndim == 2 else parts[i].reshape(len(parts[i]), -1)
            columns.append((flat if start is None else flat.long() - start).float())
        columns = columns or [self._low.new_empty(len(parts[0]), 0)]
        packed = [columns[0] if len(columns) == 1 else torch.cat(columns, 1)]
        for leaf, shape, channels_last in self._layout.images:
            pixels = parts[leaf].to(torch.uint8)
            packed.append(pixels.movedim(-1, 1) if channels_last else pixels.view(-1, *shape))
        return packed

    def observe(self, rows: Tensor) -> None:
        torch.minimum(self._low, rows.amin(0), out=self._low)
        torch.maximum(self._high, rows.amax(0), out=self._high)

    def tensors(self) -> dict[str, Tensor]:
        return {"seen.low": self._low, "seen.high": self._high}

    def ranges(self) -> dict[str, Range]:
        starts = self._layout.per_element(1)
        low, high = (bound.cpu().numpy() + starts for bound in (self._low, self._high))
        return ranges_by_leaf(self._layout.row_leaves.items(), low, high)
