"""The part of an observation that is no image, as features."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from actserve_policy.bundle.manifest import Range
from actserve_trainer.data.normalizer import Normalizer
from actserve_trainer.data.trajectory import Leaves
from actserve_trainer.networks.layout import CELL_BITS, ObservationLayout
from actserve_trainer.networks.modules import Parent
from actserve_trainer.run.ranges import ranges_by_leaf

_CELL_VARIANCE = 0.02
"""Added to the variance of a grid cell or its bit. Otherwise any rare sight would saturate dozens of inputs."""


class Rows(Parent):
    """A row's Box elements and its cells' lowest bits, normalised, and then a one-hot code of each discrete element.

    A grid's cells are mostly codes, such as 5 for a key and 6 for a ball. As numbers those are nearly the same.
    """

    def __init__(self, layout: ObservationLayout, normalize: bool) -> None:
        super().__init__()
        self.layout = layout
        self.dtype = torch.float64 if layout.needs_float64 else torch.float32
        counts = layout.counts
        numeric = np.flatnonzero(counts == 0)
        codes = np.concatenate([[], *map(np.arange, counts[counts > 0])])
        self.has_starts = bool(layout.starts.any())
        self.has_cells = len(layout.cells) > 0
        self.has_codes = len(codes) > 0
        self.has_numbers = len(numeric) > 0

        self.starts = _constant(layout.starts, torch.float64)
        self.numeric = _constant(numeric, torch.int64)
        self.cells = _constant(layout.cells, torch.int64)
        self.shifts = _constant(0.5 ** np.arange(CELL_BITS)[:, None], torch.float32)
        # For each one-hot feature: the element of a row that it reads, and the value that turns it on.
        self.coded = _constant(np.repeat(np.arange(len(counts)), counts), torch.int64)
        self.codes = _constant(codes, torch.float32)

        self.normalizer = None
        if normalize and self.has_numbers:
            is_cell = np.append(np.isin(numeric, layout.cells), np.ones(CELL_BITS * len(layout.cells)))
            self.normalizer = Normalizer(torch.tensor(is_cell) * _CELL_VARIANCE, self.dtype)
        self.lowest = nn.Buffer(torch.full((layout.elements,), math.inf, dtype=self.dtype))
        self.highest = nn.Buffer(torch.full((layout.elements,), -math.inf, dtype=self.dtype))

    def pack(self, observations: Leaves) -> Tensor:
        """[N, elements]"""
        dtype = torch.float64 if self.has_starts else self.dtype  # float32 cannot count from 2³⁰
        columns = [_matrix(observations[index], dtype) for index in self.layout.in_rows]
        rows = joined(columns)
        return (rows - self.starts).to(self.dtype) if self.has_starts else rows

    def forward(self, rows: Tensor) -> Tensor:
        """From [N, elements] to [N, features]."""
        features = []
        if self.has_numbers:
            numbers = self._numbers(rows)
            normalizer = self.normalizer
            features.append(normalizer.forward(numbers) if normalizer else numbers.float())
        if self.has_codes:
            features.append((rows.index_select(1, self.coded).float() == self.codes).float())
        return joined(features)

    def observe(self, rows: Tensor) -> None:
        """Takes rows into the ranges seen, and into the normaliser."""
        rows = rows.T.contiguous().T  # column-major, as reductions are several times quicker along memory
        self.lowest.clamp_(max=rows.amin(0))
        self.highest.clamp_(min=rows.amax(0))
        if self.normalizer:
            self.normalizer.observe(self._numbers(rows))

    def ranges(self) -> dict[str, Range]:
        lowest = self.lowest.cpu().numpy() + self.layout.starts
        highest = self.highest.cpu().numpy() + self.layout.starts
        return ranges_by_leaf(self.layout.row_leaves, lowest, highest)

    def _numbers(self, rows: Tensor) -> Tensor:
        numbers = rows.index_select(1, self.numeric) if self.has_codes else rows
        if not self.has_cells:
            return numbers
        cells = rows.index_select(1, self.cells).float()
        shifted = (cells[:, None] * self.shifts).floor().flatten(1)
        bits = shifted.sub((shifted * 0.5).floor(), alpha=2)
        return torch.cat([numbers, bits.to(self.dtype)], 1)


def joined(parts: list[Tensor]) -> Tensor:
    """Side by side. A single part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _matrix(leaf: Tensor, dtype: torch.dtype) -> Tensor:
    if leaf.ndim != 2:
        leaf = leaf.reshape(leaf.shape[0], math.prod(leaf.shape[1:]))
    return leaf if leaf.dtype == dtype else leaf.to(dtype)


def _constant(array: np.ndarray, dtype: torch.dtype) -> Tensor:
    """It moves with its module, but no checkpoint holds it."""
    return nn.Buffer(torch.tensor(array, dtype=dtype), persistent=False)
