"""`--target-kl`: slows the actor while its updates change the policy too much."""

import torch
from torch import Tensor, nn

from actserve_trainer.algorithms.adam import Adam

_GAIN = 0.25  # KL grows about as the square of the rate, so this corrects half of an error
_MOST_CHANGE = 1.5
_LEAST_SHARE = 0.01


class KLBrake(nn.Module):
    """Adapts the actor's learning rate to a KL target. One fixed rate moves some policies much further than others."""

    def __init__(self, target: float, optimizer: Adam) -> None:
        """The optimiser's first group is the actor's."""
        super().__init__()
        rates = optimizer.rates
        self.target = target
        self.share = nn.Buffer(rates.new_ones(()))
        is_actors = torch.arange(len(rates), device=rates.device) < optimizer.group_sizes[0]
        self.is_actors = nn.Buffer(is_actors, persistent=False)

    def shares(self) -> Tensor:
        """A factor for each of the optimiser's rates."""
        return torch.where(self.is_actors, self.share, 1)

    def adapt(self, kl: Tensor, annealed: Tensor | float) -> None:
        """The target is annealed with the rates. Otherwise the brake would ease off and undo the annealing."""
        change = (self.target * annealed / kl.clamp(min=1e-12)).pow(_GAIN).clamp(1 / _MOST_CHANGE, _MOST_CHANGE)
        self.share.mul_(change).clamp_(_LEAST_SHARE, 1)
