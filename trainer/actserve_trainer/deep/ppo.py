"""Proximal policy optimisation: several passes over each rollout, in minibatches, with the policy's change clipped."""

from collections.abc import Iterator

import torch
from torch import Tensor

from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.experience import Sequences, returns_of
from actserve_trainer.deep.losses import clipped_policy_loss, value_loss
from actserve_trainer.deep.optimizer import Optimizer, UpdateResult
from actserve_trainer.deep.returns import standardized
from actserve_trainer.deep.rollout import Rollout
from actserve_trainer.settings.networks import PPOSettings

_MOST_WEIGHT = 4  # or one unlikely draw would make up a whole minibatch's gradient


class PPO:
    value_gain = 0.1

    def __init__(self, agent: Agent, settings: PPOSettings, generator: torch.Generator) -> None:
        self._agent, self._settings, self._generator = agent, settings, generator
        self.optimizer = Optimizer(agent, settings.epochs * settings.minibatches)

    def update(self, rollout: Rollout) -> UpdateResult:
        agent, settings = self._agent, self._settings
        old = Sequences.of(rollout).predicted_by(agent)
        returns = returns_of(rollout, old.values, agent)
        advantages = returns - old.values
        if settings.normalize_advantages and len(returns) > 1:
            advantages = standardized(advantages, settings.advantage_floor)
        if rollout.log_probs is not None:
            # Another policy drew these steps, so each counts by how much likelier it is now. The clip stays about the
            # policy as it was before this update, or every update on older steps would pull it back to them.
            advantages *= (old.log_probs - rollout.log_probs).exp().clamp_(max=_MOST_WEIGHT)
        by_step, history = torch.stack([old.log_probs, advantages, returns]), []
        for number, places in enumerate(self._minibatches(rollout)):
            old_log_probs, advantages, targets = by_step.index_select(1, places.flatten())
            with torch.enable_grad():
                new = Sequences.at(rollout, places).predicted_by(agent)
                policy_loss = clipped_policy_loss(new.log_probs, old_log_probs, advantages, settings.clip)
                losses = policy_loss, value_loss(new.values, targets)
                norm = self.optimizer.step(*losses, new, number)
            history.append(torch.stack([*losses, norm]))
        return UpdateResult(old, returns, *torch.stack(history).mean(0))

    def _minibatches(self, rollout: Rollout) -> Iterator[Tensor]:
        """[steps, sequences] places in the rollout. Without memory a sequence is one step."""
        rewards, length = rollout.outcomes.rewards, self._settings.sequence_length
        places = torch.arange(rewards.numel(), device=rewards.device).view(-1, length, rewards.shape[1])
        places = places.transpose(0, 1).flatten(1)
        for _ in range(self._settings.epochs):
            order = rewards.new_empty(places.shape[1]).uniform_(generator=self._generator).argsort()
            yield from places.index_select(1, order).tensor_split(min(self._settings.minibatches, len(order)), 1)
