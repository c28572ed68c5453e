"""From observations to the numbers that the heads, or the memory, take."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from actserve_trainer.deep.moments import Moments
from actserve_trainer.deep.observations import CELL_BITS, ObservationLayout

CLIP = 10.0
"""A normalised element goes no further from 0."""
IMAGE_FEATURES = 256
_CELL_VARIANCE = 0.02
"""Added to that of a cell or its bit. Otherwise every unusual sight puts dozens of inputs at `CLIP`."""


class RowEncoder:
    """A row's Box elements and its cells' lowest bits, normalised, and then a one-hot code of each discrete element.

    A grid's cells are mostly codes, such as 5 for a key and 6 for a ball. As numbers those are nearly the same.
    """

    def __init__(self, layout: ObservationLayout, normalize: bool, device: torch.device) -> None:
        counts = layout.per_element(0)
        self.numeric = torch.tensor(np.flatnonzero(counts == 0), device=device)
        """The Box elements of a row."""
        self.cells = torch.tensor(layout.cells(), device=device)
        self.shifts = 0.5 ** torch.arange(CELL_BITS, device=device)[:, None]
        self.coded = torch.tensor(np.repeat(np.arange(len(counts)), counts), device=device)
        """For each one-hot feature, the element of a row that it reads..."""
        codes = np.concatenate([[], *map(np.arange, counts[counts > 0])])
        self.codes = torch.tensor(codes, dtype=torch.float32, device=device)
        """...and the value that turns it on."""
        self.normalizes, self._has_codes = normalize and len(self.numeric) > 0, len(codes) > 0
        self._has_cells = len(self.cells) > 0
        self.mean = torch.zeros(layout.features - len(codes), device=device)
        self.scale = torch.ones_like(self.mean)
        self.moments = Moments(len(self.mean), device)
        self._added_variance = torch.full_like(self.moments.variance, _CELL_VARIANCE)
        self._added_variance[: len(self.numeric)].masked_fill_(~torch.isin(self.numeric, self.cells), 1e-12)

    def __call__(self, rows: Tensor) -> Tensor:
        x = self._numbers(rows)
        if self.normalizes:
            x = (x - self.mean).mul_(self.scale).clamp_(-CLIP, CLIP)
        return torch.cat([x, rows.index_select(1, self.coded).eq_(self.codes)], 1) if self._has_codes else x

    def _numbers(self, rows: Tensor) -> Tensor:
        numbers = rows.index_select(1, self.numeric) if self._has_codes else rows
        if not self._has_cells:
            return numbers
        shifted = (rows.index_select(1, self.cells)[:, None] * self.shifts).floor_().flatten(1)
        return torch.cat([numbers, shifted.sub_((shifted * 0.5).floor_(), alpha=2)], 1)

    def observe(self, rows: Tensor) -> None:
        """Takes rows into the normalisation."""
        if self.normalizes:
            self.moments.add(self._numbers(rows))
            self.mean.copy_(self.moments.mean)
            self.scale.copy_((self.moments.variance + self._added_variance).rsqrt_())

    def count_as_seen(self, rows: int) -> None:
        """Makes `mean` and `scale` the statistics of so many rows, so that the next few barely move them."""
        self.moments.count.fill_(rows)
        self.moments.mean.copy_(self.mean)
        self.moments.variance.copy_((self.scale.double() ** -2 - self._added_variance).clamp_(min=0))


def convolutions(height: int, width: int) -> list[tuple[int, int, int, int]]:
    """Each layer's channels, kernel and stride, and how many values it gives."""
    layers = []
    plan = [(16, 8, 4), (32, 4, 2), (32, 3, 1)] if min(height, width) >= 64 else [(16, 4, 2), (32, 3, 2), (32, 3, 1)]
    for channels, kernel, stride in plan:
        height, width = (height - kernel) // stride + 1, (width - kernel) // stride + 1
        layers.append((channels, kernel, stride, channels * height * width))
    return layers


class ImageEncoder(nn.Module):
    """Three convolutions and a linear layer, each followed by ReLU."""

    def __init__(self, channels: int, height: int, width: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList()
        for outputs, kernel, stride, _ in (layers := convolutions(height, width)):
            self.convolutions.append(nn.Conv2d(channels, outputs, kernel, stride))
            channels = outputs
        self.linear = nn.Linear(layers[-1][-1], IMAGE_FEATURES)

    def forward(self, pixels: Tensor) -> Tensor:
        x = pixels.to(torch.float32, memory_format=torch.channels_last).div_(255)
        for convolution in self.convolutions:
            x = convolution(x).relu_()
        features: Tensor = self.linear(x.flatten(1)).relu_()
        return features


def orthogonal_(weight: Tensor, generator: torch.Generator, gain: float = math.sqrt(2)) -> None:
    """Drawn on the CPU, so that every device starts alike."""
    weight.copy_(nn.init.orthogonal_(torch.empty(weight.shape), gain, generator))
