"""What A2C and PPO share: the network, the critic's targets and the gradient step."""

import math
from collections.abc import Iterator
from itertools import cycle, islice

import torch
from torch import Tensor, nn

from actserve_trainer.algorithms.adam import Adam
from actserve_trainer.algorithms.algorithm import CLONE_STD, Algorithm, Setup
from actserve_trainer.algorithms.muon import Muon
from actserve_trainer.data.returns import lambda_returns, standardized, standardized_by_episode
from actserve_trainer.data.reward_scale import RewardScale
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.asymmetric import AsymmetricNetwork
from actserve_trainer.networks.batch import Batch, minibatches
from actserve_trainer.networks.layers import HiddenLayers
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.networks import ActorCriticSettings

OVERSHOOT_WEIGHT = 0.1
_WARM_UP_UPDATES = 64
_WARM_UP_MINIBATCHES = 8


class ActorCritic(Algorithm):
    def __init__(
        self, setup: Setup, settings: ActorCriticSettings, value_gain: float = 0.1, std_rate_factor: float = 1
    ) -> None:
        """A Gaussian's log σ learns at `std_rate_factor` times the actor's rate."""
        super().__init__()
        self.settings = settings
        self.generator = setup.generator
        network = AsymmetricNetwork if settings.critic_only else PolicyNetwork
        self.policy = network(setup.spaces, settings, value_gain).to(setup.device)
        self.reward_scale = RewardScale(settings.discount, setup.slots).to(setup.device)
        self.optimizer = self._make_optimizer(self._learning_rates(std_rate_factor))

    def returns(self, data: Trajectory, next_values: Tensor) -> Tensor:
        """λ-returns: the critic's targets, in its unit, and flat as a batch is."""
        return self._returns(data, self._scaled_rewards(data), next_values)

    def _returns(self, data: Trajectory, rewards: Tensor, next_values: Tensor) -> Tensor:
        settings = self.settings
        ended = data.ended
        # A critic of standardised returns cannot bootstrap, so a time limit counts as termination.
        terminated = data.terminated if settings.has_value else ended
        returns = lambda_returns(rewards, next_values, terminated, ended, settings.discount, settings.return_lambda)
        return (returns if settings.has_value else standardized_by_episode(returns, ended)).flatten()

    def normalized(self, advantages: Tensor, batch: Batch) -> Tensor:
        if self.settings.normalize_advantages and len(advantages) > 1:
            return standardized(advantages, self.settings.advantage_floor, batch.valid)
        return advantages

    def descend(self, loss: Tensor, progress: Tensor) -> Tensor:
        """One gradient step. Gives the gradient's norm."""
        norm = self.optimizer.step(loss, self.rate_share(progress))
        for gaussian in self.policy.heads.gaussians:
            gaussian.limit_std()
        return norm

    def rate_share(self, progress: Tensor) -> Tensor | float:
        """The factor on the learning rates: they fall linearly to 0 if they are annealed."""
        return 1 - progress if self.settings.anneal else 1

    @torch.no_grad()
    def calibrate(self, data: Trajectory) -> None:
        """Rescales the critic's output layer to this data's reward unit, so that its values keep their meaning."""
        earlier_unit = self.policy.value_unit.clone()
        self.policy.value_unit.fill_(1)
        self._scaled_rewards(data)
        for weights in self.policy.critic_output.parameters():
            weights.mul_(earlier_unit / self.policy.value_unit)

    @torch.no_grad()
    def start_exploring(self) -> None:
        if "initial_std" not in self.settings.model_fields_set:
            for gaussian in self.policy.heads.gaussians:
                gaussian.log_std.clamp_(min=math.log(CLONE_STD))

    def warm_up_critic(self, rollouts: Iterator[Trajectory]) -> None:
        """Fits the critic with the policy frozen. An untrained critic's advantages are noise, and would undo a good
        policy.
        """
        policy = self.policy
        settings = self.settings
        played = [(data, self._scaled_rewards(data) * policy.value_unit) for data in rollouts]
        critic = [weights for name, weights in policy.named_parameters() if name.startswith("critic")]
        optimizer = Adam([dict.fromkeys(critic, settings.critic_learning_rate)], settings.max_gradient_norm)
        for data, rewards in islice(cycle(played), max(_WARM_UP_UPDATES, len(played))):
            batch, final_inputs = policy.prepare(data)
            with torch.no_grad():
                old = policy.predict(batch)
            returns = self._returns(data, rewards / policy.value_unit, policy.next_values(data, final_inputs, old))
            for indices in minibatches(data, settings.sequence_length, _WARM_UP_MINIBATCHES, self.generator):
                minibatch = batch.sequences(indices, old.memories)
                errors = returns[indices.flatten()] - policy.predict(minibatch).values
                optimizer.step(minibatch.mean(errors * errors))

    def forget_open_episodes(self) -> None:
        self.reward_scale.open_sums.zero_()

    def _scaled_rewards(self, data: Trajectory) -> Tensor:
        if not self.settings.normalize_rewards:
            return data.rewards
        with torch.inference_mode():
            rewards, unit = self.reward_scale.forward(data)
            self.policy.value_unit.copy_(unit)
        return rewards

    def _make_optimizer(self, groups: list[dict[nn.Parameter, float]]) -> Adam:
        if self.settings.optimizer == "adam":
            return Adam(groups, self.settings.max_gradient_norm)
        stacks = [module for module in self.policy.modules() if isinstance(module, HiddenLayers)]
        matrices = [weights for layers in stacks for weights in layers.parameters() if weights.ndim == 2]
        return Muon(groups, self.settings.max_gradient_norm, matrices)

    def _learning_rates(self, std_rate_factor: float) -> list[dict[nn.Parameter, float]]:
        """The optimiser's groups: the actor with all shared layers, and then a separate critic if there is one."""
        policy = self.policy
        settings = self.settings
        actor = {weights: settings.learning_rate for weights in policy.parameters() if weights.requires_grad}
        for gaussian in policy.heads.gaussians:
            actor[gaussian.log_std] *= std_rate_factor
        if policy.critic is None:
            return [actor]
        critic_weights = [weights for name, weights in policy.named_parameters() if name.startswith("critic")]
        critic = dict.fromkeys(critic_weights, settings.critic_learning_rate)
        return [{weights: rate for weights, rate in actor.items() if weights not in critic}, critic]
