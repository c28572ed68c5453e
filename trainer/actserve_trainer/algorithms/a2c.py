"""Advantage actor-critic (Mnih et al., 2016; Sutton and Barto, 2018, section 13.5): one gradient step on each rollout.

The critic V(s) learns to predict the return G. The actor π(a|s) makes an action likelier in proportion to its
advantage G - V(s): how much better things went after it than the critic expected.
"""

import torch
from torch import Tensor

from actserve_trainer.algorithms.actor_critic import OVERSHOOT_WEIGHT, ActorCritic
from actserve_trainer.algorithms.algorithm import Setup
from actserve_trainer.algorithms.losses import explained_variance
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.settings.networks import A2CSettings

_CENTERING_RATE = 0.5
_STD_RATE_FACTOR = 5  # Adam moves each parameter about equally far, and the mean has thousands where log σ has one


class A2C(ActorCritic):
    settings: A2CSettings

    def __init__(self, setup: Setup, settings: A2CSettings) -> None:
        value_gain = 0.1 if settings.center_values else 1
        super().__init__(setup, settings, value_gain, _STD_RATE_FACTOR)

    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        settings = self.settings
        batch, final_inputs = self.policy.prepare(data)
        prediction = self.policy.predict(batch)  # log π(a|s) and V(s)
        next_values = self.policy.next_values(data, final_inputs, prediction)  # V(s')

        returns = self.returns(data, next_values)  # G
        errors = returns - prediction.values  # G - V(s)
        advantages = self.normalized(errors.detach(), batch)  # constants to the actor
        if settings.center_values and len(errors) > 1:
            errors = errors - self._center_values(batch.mean(errors.detach()))

        policy_loss = -batch.mean(advantages * prediction.log_probs)
        value_loss = batch.mean(errors * errors)
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_bonus * prediction.entropy
        gradient_norm = self.descend(loss + OVERSHOOT_WEIGHT * prediction.overshoot, progress)

        self.policy.observe(data, batch)
        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "loss/gradient_norm": gradient_norm,
            "policy/entropy": prediction.entropy,
            "critic/explained_variance": explained_variance(prediction.values.detach(), returns),
        }

    @torch.no_grad()
    def _center_values(self, mean_error: Tensor) -> Tensor:
        """Moves the critic's output bias towards the mean error, and returns that error for the caller to subtract.

        Left to the gradient, the mean error would be learnt by every weight. Unusual states would then look better or
        worse than they are, and the actor would settle on that before it had met a real reward.
        """
        self.policy.critic_output.bias.add_(mean_error, alpha=_CENTERING_RATE)
        return mean_error
