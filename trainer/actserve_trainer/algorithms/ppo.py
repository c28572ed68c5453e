"""Proximal policy optimisation (Schulman et al., 2017): several passes over each rollout, in minibatches.

As in A2C, the actor follows the advantages. But it gains nothing by moving an action's probability far from what it
was before the update, so the same steps can be used again.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from actserve_trainer.algorithms.actor_critic import OVERSHOOT_WEIGHT, ActorCritic
from actserve_trainer.algorithms.algorithm import Setup
from actserve_trainer.algorithms.anchor import Anchor, divergence
from actserve_trainer.algorithms.kl_brake import KLBrake
from actserve_trainer.algorithms.losses import approximate_kl, clipped_objective, explained_variance
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.batch import minibatches
from actserve_trainer.settings.networks import PPOSettings

_MOST_WEIGHT = 4  # or one unlikely draw would make up a whole minibatch's gradient


class PPO(ActorCritic):
    settings: PPOSettings

    def __init__(self, setup: Setup, settings: PPOSettings) -> None:
        super().__init__(setup, settings)
        self.brake = KLBrake(settings.target_kl, self.optimizer) if settings.target_kl else None
        self.anchor = Anchor(self.policy, settings.anchor_rate) if settings.anchor_weight else None

    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        settings = self.settings
        batch, final_inputs = self.policy.prepare(data)
        with torch.no_grad():
            old = self.policy.predict(batch)
        returns = self.returns(data, self.policy.next_values(data, final_inputs, old))
        advantages = self.normalized(returns - old.values, batch)
        if data.log_probs is not None:
            # Another policy drew these actions, so each counts by how much likelier it is now. The clip stays about
            # the policy as it was before this update, or older steps would pull it back to them (Hilton et al., 2022).
            advantages = advantages * (old.log_probs - data.log_probs.flatten()).exp().clamp(max=_MOST_WEIGHT)
        if self.anchor:
            self.anchor.follow(self.policy)
        anchor_log_probs = self.anchor.log_probs(batch) if self.anchor else old.log_probs
        by_step = torch.stack([old.log_probs, anchor_log_probs, advantages, returns])
        entropy_bonus = self.entropy_bonus(progress)

        history = []
        for indices in self.minibatches(data):
            minibatch = batch.sequences(indices, old.memories)
            old_log_probs, anchor_log_probs, advantages, targets = by_step.index_select(1, indices.flatten()).unbind()
            new = self.policy.predict(minibatch)
            errors = targets - new.values
            policy_loss = -minibatch.mean(clipped_objective(new.log_probs, old_log_probs, advantages, settings.clip))
            value_loss = minibatch.mean(errors * errors)
            loss = policy_loss + settings.value_weight * value_loss - entropy_bonus * new.entropy
            if self.anchor:
                loss = loss + settings.anchor_weight * minibatch.mean(divergence(new.log_probs, anchor_log_probs))
            gradient_norm = self.descend(loss + OVERSHOOT_WEIGHT * new.overshoot, progress)
            history.append(torch.stack([policy_loss.detach(), value_loss.detach(), gradient_norm]))

        policy_loss, value_loss, gradient_norm = torch.stack(history).mean(0).unbind()
        kl = approximate_kl(new.log_probs.detach(), old_log_probs, minibatch.valid)
        if self.brake:
            self.brake.adapt(kl, super().rate_share(progress))
        self.policy.observe(data, batch)
        return {
            "loss/policy": policy_loss,
            "loss/value": value_loss,
            "loss/gradient_norm": gradient_norm,
            "policy/entropy": old.entropy,
            "policy/kl": kl,
            "critic/explained_variance": explained_variance(old.values, returns),
        }

    def entropy_bonus(self, progress: Tensor) -> Tensor | float:
        first = self.settings.entropy_bonus
        final = self.settings.final_entropy_bonus
        return first if final is None else first + (final - first) * progress

    def rate_share(self, progress: Tensor) -> Tensor | float:
        annealed = super().rate_share(progress)
        return self.brake.shares() * annealed if self.brake else annealed

    def minibatches(self, data: Trajectory) -> Iterator[Tensor]:
        """[steps, sequences] indices of the flattened steps, for all epochs. Without memory a sequence is one step."""
        settings = self.settings
        for _ in range(settings.epochs):
            yield from minibatches(data, settings.sequence_length, settings.minibatches, self.generator)
