"""The mean and variance of everything seen so far."""

import torch
from torch import Tensor, nn


class Moments(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean = nn.Buffer(torch.zeros(width, dtype=torch.float64))
        self.variance = nn.Buffer(torch.zeros(width, dtype=torch.float64))

    def add(self, columns: Tensor) -> None:
        """Merges in [width, N] float64 values (Chan et al., 1979). Reductions are quickest along the last axis."""
        count = columns.shape[1]
        mean = columns.mean(1)
        variance = (columns - mean[:, None]).square_().mean(1)
        share = count / self.count.add_(count)
        shift = mean - self.mean
        self.variance.lerp_(variance.addcmul_(shift * shift, 1 - share), share)
        self.mean.addcmul_(shift, share)
