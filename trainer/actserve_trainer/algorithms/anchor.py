"""`--anchor-weight`: a pull towards a slowly moving copy of the policy (Sokota et al., 2023, call it the magnet).

In self-play, best replies chase each other round the equilibrium. The pull turns that circle into a spiral inwards.
Unlike an entropy bonus it leaves no bias, since the copy ends where the policy does.
"""

import copy

import torch
from torch import Tensor, nn

from actserve_trainer.networks.batch import Batch
from actserve_trainer.networks.policy import PolicyNetwork


class Anchor(nn.Module):
    def __init__(self, policy: PolicyNetwork, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.copy = copy.deepcopy(policy).requires_grad_(False)
        self.share = nn.Buffer(torch.ones_like(policy.value_unit))
        """How far it moves next. The first time it takes the whole policy, which may be an earlier version's."""

    @torch.no_grad()
    def follow(self, policy: PolicyNetwork) -> None:
        for own, weights in zip(self.copy.parameters(), policy.parameters(), strict=True):
            own.lerp_(weights, self.share)
        for held, newest in zip(self.copy.buffers(), policy.buffers(), strict=True):
            held.copy_(newest)
        self.share.fill_(self.rate)

    @torch.no_grad()
    def log_probs(self, batch: Batch) -> Tensor:
        return self.copy.predict(batch).log_probs


def divergence(log_probs: Tensor, anchor_log_probs: Tensor) -> Tensor:
    """½ (log π - log π_anchor)² for each step. On the policy's own draws, its gradient is that of KL(π ‖ π_anchor)."""
    return (log_probs - anchor_log_probs).square() / 2
