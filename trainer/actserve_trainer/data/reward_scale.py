"""Scales rewards so that returns are about 1, whatever the environment's unit (Engstrom et al., 2020)."""

import math

import torch
from torch import Tensor, nn

from actserve_trainer.data.returns import running_sums
from actserve_trainer.data.trajectory import Trajectory

_MOST_GROWTH = 100


class RewardScale(nn.Module):
    """The unit is the running root mean square of the discounted sum of an episode's rewards so far."""

    def __init__(self, discount: float, slots: int) -> None:
        """`slots` is how many episodes continue from one trajectory into the next.

        It is 0 for a log, whose trajectories hold whole episodes that run on from each slot into the next.
        """
        super().__init__()
        self.discount = discount
        self.open_sums = nn.Buffer(torch.zeros(slots))
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.mean_square = nn.Buffer(torch.zeros((), dtype=torch.float64))
        self.largest = nn.Buffer(torch.zeros(()))

    def forward(self, data: Trajectory) -> tuple[Tensor, Tensor]:
        """Updates the statistics. Returns the scaled rewards, and the unit."""
        rewards = limited(data.rewards, self.largest)
        squares = self._discounted_sums(rewards, data.ended).double().square_()
        share = squares.numel() / self.count.add_(squares.numel())
        unit = self.mean_square.lerp_(squares.mean(), share).sqrt().float()
        unit.masked_fill_(unit == 0, 1)
        return rewards / unit, unit

    def _discounted_sums(self, rewards: Tensor, ended: Tensor) -> Tensor:
        if not len(self.open_sums):
            rewards = rewards.T.reshape(-1, 1)
            ended = ended.T.reshape(-1, 1)
        factors = ~ended * self.discount
        # The first step takes the open sum whole, as that has been discounted already.
        earlier_factors = nn.functional.pad(factors[:-1], (0, 0, 1, 0), value=1)
        if not len(self.open_sums):
            return running_sums(rewards, earlier_factors, rewards.new_zeros(1))
        sums = running_sums(rewards, earlier_factors, self.open_sums)
        torch.mul(sums[-1], factors[-1], out=self.open_sums)
        return sums


def limited(rewards: Tensor, largest: Tensor) -> Tensor:
    """Clips rewards to 100 times the largest seen so far, or at first to 100 times the batch's second largest.

    So one outlier cannot dominate the scale for good, while a large reward that recurs soon counts in full. Updates
    `largest` in place.
    """
    sizes = rewards.abs().flatten().topk(min(2, rewards.numel())).values
    usual = torch.where(largest > 0, largest, sizes[-1])
    limit = (usual * _MOST_GROWTH).masked_fill_(usual == 0, math.inf)
    largest.clamp_(min=torch.minimum(sizes[0], limit))
    return rewards.clamp(-limit, limit)
