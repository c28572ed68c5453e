"""Puts rewards in a unit where returns fit a categorical critic's support."""

import torch
from torch import Tensor, nn

from actserve_trainer.data.moments import Moments
from actserve_trainer.data.returns import running_sums
from actserve_trainer.data.reward_scale import limited
from actserve_trainer.data.trajectory import Trajectory


class ReturnScale(nn.Module):
    """The unit is max(std G, max |G| / limit), for the discounted sum G of an episode's rewards so far."""

    def __init__(self, discount: float, slots: int, limit: float) -> None:
        """`slots` is as in `Setup`."""
        super().__init__()
        self.discount = discount
        self.limit = limit
        self.open_sums = nn.Buffer(torch.zeros(slots, 2))
        """For each slot's episode: the discounted sum of its rewards, and that of a 1 for each step."""
        self.largest_reward = nn.Buffer(torch.zeros(()))
        self.moments = Moments(1)
        self.largest = nn.Buffer(torch.zeros((), dtype=torch.float64))

    @property
    def unit(self) -> Tensor:
        unit = torch.maximum(self.moments.variance[0].sqrt(), self.largest / self.limit).float()
        return unit.masked_fill_(unit == 0, 1)

    def observe(self, data: Trajectory, is_log: bool = False) -> None:
        """A log's episodes run on from each slot into the next."""
        rewards = limited(data.rewards, self.largest_reward)
        ended = data.ended
        cut_off = data.truncated & ~data.terminated
        open_sums: Tensor = self.open_sums
        if is_log:
            rewards, ended, cut_off = (steps.T.reshape(-1, 1) for steps in (rewards, ended, cut_off))
            open_sums = rewards.new_zeros(1, 2)
        factors = (~ended * self.discount)[..., None]
        terms = torch.stack([rewards, torch.ones_like(rewards)], 2)
        sums = running_sums(terms, torch.cat([torch.ones_like(factors[:1]), factors[:-1]]), open_sums)
        torch.mul(sums[-1], factors[-1], out=open_sums)

        returns, steps = sums.double().unbind(2)
        self.moments.add(returns.reshape(1, -1))
        # A critic looks past a time limit, so a short episode's sum counts as it would if the episode went on alike.
        endless_returns = returns / (steps * (1 - self.discount))
        self.make_room(torch.where(cut_off, endless_returns, returns).abs().max())

    def make_room(self, size: Tensor) -> None:
        """For a return of this size."""
        self.largest.clamp_(min=size)

    def forget_open_episodes(self) -> None:
        self.open_sums.zero_()
