"""Adds up each episode's return and length across trajectories, for the training curve."""

import torch
from torch import Tensor, nn

from actserve_trainer.data.trajectory import Trajectory


class EpisodeTotals(nn.Module):
    def __init__(self, slots: int) -> None:
        super().__init__()
        self.open = nn.Buffer(torch.zeros(2, slots))
        """The return and the length so far of each slot's episode."""

    def forward(self, data: Trajectory) -> dict[str, Tensor]:
        """How many episodes ended, and the sums of their returns and lengths."""
        ends_ahead = data.ended.flip(0).cumsum(0).flip(0)
        finished = ends_ahead > 0  # whether a step's episode ends within the trajectory
        terms = torch.stack([data.rewards, torch.ones_like(data.rewards)])
        terms[:, 0] += self.open
        episodes = ends_ahead[0]
        if data.valid is not None:
            terms = torch.where(data.valid, terms, 0)
            episodes = data.ended & data.valid
        torch.sum(terms * ~finished, 1, out=self.open)
        returns, lengths = (terms * finished).sum((1, 2)).unbind()
        return {"episodes": episodes.sum(dtype=torch.float32), "returns": returns, "lengths": lengths}
