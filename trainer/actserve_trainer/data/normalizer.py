"""Gives each element of an observation a mean of 0 and a deviation of 1, whatever its unit and offset."""

import math

import torch
from torch import Tensor, nn

from actserve_trainer.data.moments import Moments

CLIP = 10.0
"""A normalised element goes no further from 0."""
_ROUNDING = 1e-14  # the deviation, relative to its mean, that float64 sums can give a constant
_QUARTILE_SAMPLE = 32


class Normalizer(nn.Module):
    """An element that has never varied becomes 0, since nothing can have been learnt about it."""

    def __init__(self, added_variance: Tensor, dtype: torch.dtype) -> None:
        """`added_variance` has a number for each element. It limits how much a rare change is magnified."""
        super().__init__()
        width = len(added_variance)
        self.mean = nn.Buffer(torch.zeros(width, dtype=dtype))
        self.scale = nn.Buffer(torch.ones(width, dtype=dtype))
        self.moments = Moments(width)
        self.added_variance = nn.Buffer(added_variance.double(), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean).mul_(self.scale).float().clamp_(-CLIP, CLIP)

    def observe(self, values: Tensor) -> None:
        """Takes [N, width] values into the statistics."""
        columns = values.T.to(torch.float64, memory_format=torch.contiguous_format)
        self.moments.add(self._winsorized(columns))
        self.mean.copy_(self.moments.mean)
        self.scale.copy_(self._deviation().reciprocal_()).nan_to_num_(posinf=0)

    def count_as_seen(self, count: int) -> None:
        """Treats `mean` and `scale` as the statistics of `count` values, so that the next few barely move them."""
        variance = self.scale.double().pow(-2).nan_to_num(posinf=0) - self.added_variance
        self.moments.count.fill_(count)
        self.moments.mean.copy_(self.mean)
        self.moments.variance.copy_(variance.clamp(min=0))

    def _deviation(self) -> Tensor:
        deviation = (self.moments.variance + self.added_variance).sqrt_()
        return deviation.masked_fill_(deviation < self.moments.mean.abs().mul_(_ROUNDING), 0)

    def _winsorized(self, columns: Tensor) -> Tensor:
        """Clips outliers to Tukey's fences, or a single one would inflate its element's variance for good.

        The fences are `CLIP` spreads beyond the batch's quartiles, so they follow a change that much of a batch shares.
        An element with no spread so far is not clipped.
        """
        stride = columns.shape[1] // _QUARTILE_SAMPLE | 1  # odd, so that it does not sample just one slot
        sample = columns[:, ::stride].sort().values
        quarter = sample.shape[1] // 4
        lower = sample[:, quarter, None]
        upper = sample[:, -1 - quarter, None]
        spread = torch.maximum(upper - lower, self._deviation()[:, None])
        spread.masked_fill_(spread == 0, math.inf)
        return columns.clamp(lower.sub(spread, alpha=CLIP), upper.add(spread, alpha=CLIP))
