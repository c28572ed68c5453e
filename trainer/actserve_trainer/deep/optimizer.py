"""Descends an agent's loss. All that outlives a step is changed in place, so a CUDA graph can hold it."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from actserve_trainer.deep.adam import Adam
from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.distributions import Gaussian
from actserve_trainer.deep.experience import Predictions
from actserve_trainer.deep.rollout import Rollout

_LOG_STD_LIMITS = -7.0, 2.0
_OVERSHOOT_WEIGHT = 0.1


class UpdateResult(NamedTuple):
    """What an update saw and did."""

    before: Predictions
    returns: Tensor
    policy_loss: Tensor
    value_loss: Tensor
    gradient_norm: Tensor


class UpdateRule(Protocol):
    optimizer: "Optimizer"
    value_gain: float
    """The scale of the critic's first output weights. At 0.1, all states start about equally good."""

    def update(self, rollout: Rollout) -> UpdateResult: ...


class Optimizer:
    def __init__(self, agent: Agent, steps_per_update: int, log_std_rate_scale: float = 1) -> None:
        self._agent, settings = agent, agent.settings
        self._gaussian = agent.distribution if isinstance(agent.distribution, Gaussian) else None
        self._parameters = [parameter for group in agent.groups.values() for parameter in group]
        rates = torch.full_like(agent.vector, settings.critic_learning_rate)
        rates[agent.parts["actor"]] = settings.learning_rate
        weights = [1, settings.value_weight, -settings.entropy_bonus]
        if self._gaussian:
            rates[len(agent.actor.vector) :][: self._gaussian.width] *= log_std_rate_scale
            weights.append(_OVERSHOOT_WEIGHT)
        self._weights = rates.new_tensor(weights)
        self.adam = Adam(agent.vector, agent.parts, rates, settings.max_gradient_norm, steps_per_update)

    def prepare(self, updates: int, progress: float) -> None:
        """For the update that follows so many."""
        self.adam.prepare(updates, 1 - progress if self._agent.settings.anneal else 1)

    def step(self, policy_loss: Tensor, value_loss: Tensor, predicted: Predictions, number: int = 0) -> Tensor:
        """Descends  policy_loss + value_weight × value_loss - entropy_bonus × entropy.

        `number` counts within the update. Gives the gradient's length, which is not finite if the loss is not.
        """
        terms = [policy_loss, value_loss, predicted.entropy]
        if self._gaussian:
            terms.append(self._gaussian.overshoot(predicted.outputs))
        gradients = torch.autograd.grad(torch.stack(terms).dot(self._weights), self._parameters)
        with torch.no_grad():
            torch.cat([gradient.flatten() for gradient in gradients], out=self.adam.gradient)
            norm = self.adam.step(number).sum()
            if self._gaussian:
                self._gaussian.log_std.clamp_(*_LOG_STD_LIMITS)
        return norm
