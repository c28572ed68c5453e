"""Advantage actor-critic: one gradient step on each rollout."""

import torch

from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.experience import Sequences, returns_of
from actserve_trainer.deep.losses import policy_gradient_loss, value_loss
from actserve_trainer.deep.optimizer import Optimizer, UpdateResult
from actserve_trainer.deep.returns import standardized
from actserve_trainer.deep.rollout import Rollout
from actserve_trainer.settings.networks import A2CSettings

_CENTERING_RATE = 0.5
_LOG_STD_RATE_SCALE = 5  # Adam moves each parameter about equally far, and the mean has thousands where log σ has one


class A2C:
    def __init__(self, agent: Agent, settings: A2CSettings) -> None:
        self._agent, self._settings = agent, settings
        self.optimizer = Optimizer(agent, 1, _LOG_STD_RATE_SCALE)
        self.value_gain = 0.1 if settings.center_values else 1

    @torch.enable_grad()
    def update(self, rollout: Rollout) -> UpdateResult:
        agent, settings = self._agent, self._settings
        predicted = Sequences.of(rollout).predicted_by(agent)
        targets = returns = returns_of(rollout, predicted.values, agent)
        advantages = returns - predicted.values.detach()
        if settings.center_values and len(returns) > 1:
            # Left to the gradient, an error that all states share is learnt by every weight. That makes unusual states
            # look better or worse than they are, and the actor settles on it before it has met a real reward.
            shared = advantages.mean()
            agent.value_head.bias.add_(shared, alpha=_CENTERING_RATE)
            targets = returns - shared
        if settings.normalize_advantages and len(returns) > 1:
            advantages = standardized(advantages, settings.advantage_floor)
        losses = policy_gradient_loss(predicted.log_probs, advantages), value_loss(predicted.values, targets)
        return UpdateResult(predicted, returns, *losses, self.optimizer.step(*losses, predicted))
