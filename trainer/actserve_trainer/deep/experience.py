"""A rollout as an update learns from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.returns import lambda_returns, standardized_by_episode
from actserve_trainer.deep.rollout import Rollout


class Predictions(NamedTuple):
    """What the agent makes of some steps, one value a step."""

    log_probs: Tensor
    values: Tensor
    entropy: Tensor
    """The mean."""
    outputs: Tensor


class Sequences(NamedTuple):
    """Runs of steps that follow each other. They lie flat: the first step of each, then the second, and so on."""

    inputs: list[Tensor]
    masks: Tensor | None
    draws: Tensor
    memory: Tensor | None
    """[sequences, size]: the recurrent state before each."""
    keep: Tensor | None
    """[steps, sequences, 1]: 0 where a step begins an episode."""

    @classmethod
    def of(cls, rollout: Rollout) -> "Sequences":
        """One for each environment."""
        if rollout.memories is None:
            return cls(rollout.inputs, rollout.masks, rollout.draws, None, None)
        return cls(rollout.inputs, rollout.masks, rollout.draws, rollout.memories[0], _keep(rollout.outcomes.ended))

    @classmethod
    def at(cls, rollout: Rollout, places: Tensor) -> "Sequences":
        """`places` is [steps, sequences], and counts the rollout's steps as they lie flat."""
        flat = places.flatten()
        inputs = [part.index_select(0, flat) for part in rollout.inputs]
        masks = None if rollout.masks is None else rollout.masks.index_select(0, flat)
        memory = keep = None
        if rollout.memories is not None:
            memory = rollout.memories.flatten(0, 1).index_select(0, places[0])
            keep = _keep(rollout.outcomes.ended.take(places))
        return cls(inputs, masks, rollout.draws.index_select(0, flat), memory, keep)

    def predicted_by(self, agent: Agent) -> Predictions:
        outputs, values = agent.forward(self.inputs, self.memory, self.keep)
        log_probs, entropy = agent.distribution.log_prob_and_entropy(outputs, self.masks, self.draws)
        return Predictions(log_probs, values, entropy, outputs)


def _keep(ended: Tensor) -> Tensor:
    """A sequence's first state has been cleared already, if need be."""
    return torch.nn.functional.pad((~ended[:-1]).float(), (0, 0, 1, 0), value=1)[..., None]


def returns_of(rollout: Rollout, values: Tensor, agent: Agent) -> Tensor:
    """What the critic should have said of each step, given what it did say. It passes no gradient on."""
    outcomes, settings = rollout.outcomes, agent.settings
    envs, later = outcomes.rewards.shape[1], rollout.later_values
    next_values = torch.cat([values.detach()[envs:], later[:envs]]).index_copy_(0, outcomes.cut_steps, later[envs:])
    returns = lambda_returns(
        outcomes.rewards / agent.reward_scale,
        next_values.view(-1, envs),
        # A critic of standardised returns cannot say what would have followed a time limit.
        outcomes.terminated if settings.has_value else outcomes.ended,
        outcomes.ended,
        settings.discount,
        settings.return_lambda,
    )
    return (returns if settings.has_value else standardized_by_episode(returns, outcomes.ended)).flatten()
