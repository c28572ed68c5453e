"""A policy of Stable-Baselines3 as a module that gives a bundle's outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from actserve_policy.description import OUTPUT_NAMES, Output, StateTensor
from actserve_policy.spaces import Array, Box, MultiDiscrete, Space, leaves
from actserve_trainer.importing.conversion import CERTAIN
from actserve_trainer.importing.sb3.observations import Preparation

Tensors = Sequence[torch.Tensor]


class ExportedActor(torch.nn.Module):
    """From the leaves of raw observations, then the state, to the outputs that `names` lists."""

    def __init__(self, policy: Any, space: Space, preparation: Preparation, value: bool) -> None:
        super().__init__()
        self.policy = policy
        self.preparation = preparation
        self._space = space
        self.output: Output = "q_values" if isinstance(policy, DQNPolicy | QRDQNPolicy) else "logits"
        if isinstance(space, Box):
            self._low, self._high = (torch.tensor(bound.ravel(), dtype=torch.float32) for bound in space.bounds())
            drawn: Output = "squashed_gaussian" if policy.squash_output else "gaussian"
            self.output = "action" if isinstance(policy, TD3Policy | ARSPolicy) else drawn
        self.state = preparation.state
        if isinstance(policy, RecurrentActorCriticPolicy):
            shape = policy.lstm_actor.num_layers, policy.lstm_actor.hidden_size
            self.state += tuple(StateTensor(name=name, shape=shape, dtype="float32") for name in ("hidden", "cell"))
        self._value = value
        self.names = (
            *OUTPUT_NAMES[self.output],
            *(["value"] if value else []),
            *(tensor.output_name for tensor in self.state),
        )

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        observations, frames, memory = self._split(inputs)
        observation, frames = self.preparation(observations, frames)
        if not memory:
            return *self._outputs(observation), *frames
        policy = self.policy
        features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
        hidden, cell = _lstm_step(policy.lstm_actor, features, *memory)
        drawn_from = policy._get_action_dist_from_latent(policy.mlp_extractor.forward_actor(hidden[:, -1]))
        return *self._parameters_of(drawn_from), *frames, hidden, cell

    def by_sb3(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """The same as `forward`, by the library's own code."""
        observations, frames, memory = self._split(inputs)
        prepared, frames = self.preparation.by_sb3(observations, frames)
        observation = self.policy.obs_to_tensor(prepared)[0]
        if memory:
            states = tuple(torch.tensor(part).transpose(0, 1).contiguous() for part in memory)
            drawn_from, states = self.policy.get_distribution(observation, states, torch.zeros(len(inputs[0])))
            outputs = *self._parameters_of(drawn_from), *frames, *(part.transpose(0, 1) for part in states)
        else:
            outputs = *self._outputs(observation), *frames
        return dict(zip(self.names, map(np.asarray, outputs), strict=True))

    def predict(self, inputs: Sequence[Array]) -> Array:
        """The policy's own greedy actions."""
        observations, frames, memory = self._split(inputs)
        state = tuple(part.swapaxes(0, 1).copy() for part in memory) or None
        prepared = self.preparation.by_sb3(observations, frames)[0]
        actions: Array = self.policy.predict(prepared, state, deterministic=True)[0]
        return actions

    def _split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        first = len(leaves(self.preparation.space))
        second = first + len(self.preparation.state)
        return inputs[:first], inputs[first:second], inputs[second:]

    def _outputs(self, observation: Any) -> Tensors:
        policy: Any = self.policy
        if isinstance(self.policy, DQNPolicy):
            return [policy.q_net(observation)]
        if isinstance(self.policy, QRDQNPolicy):
            return [policy.quantile_net(observation).mean(dim=1)]
        if self.output == "action":
            action = policy(observation)
            return [self._low + 0.5 * (action + 1.0) * (self._high - self._low) if policy.squash_output else action]
        if isinstance(self.policy, ARSPolicy):
            return [policy.action_net(policy.extract_features(observation, policy.features_extractor)) * CERTAIN]
        if isinstance(self.policy, SACPolicy | TQCPolicy):
            mean, log_std, latent = policy.actor.get_action_dist_params(observation)
            return self._parameters_of(policy.actor.action_dist.proba_distribution(mean, log_std, **latent))
        value = [policy.predict_values(observation).flatten()] if self._value else []
        unchanged = type(policy).__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        if unchanged and isinstance(self._space, MultiDiscrete):  # tracing a distribution for each part is slow
            features = BaseModel.extract_features(policy, observation, policy.pi_features_extractor)
            return [policy.action_net(policy.mlp_extractor.forward_actor(features)), *value]
        return [*self._parameters_of(policy.get_distribution(observation)), *value]

    def _parameters_of(self, drawn_from: Any) -> Tensors:
        inner = getattr(drawn_from, "distributions", None) or drawn_from.distribution
        if self.output != "logits":
            return [inner.loc, inner.scale.log()]
        if isinstance(inner, torch.distributions.Bernoulli):  # each bit's logits for 0 and for 1
            return [torch.stack([torch.zeros_like(inner.logits), inner.logits], dim=2).flatten(1)]
        return [torch.cat([part.logits for part in inner], dim=1) if isinstance(inner, list) else inner.logits]


def _lstm_step(
    lstm: torch.nn.LSTM, x: torch.Tensor, hidden: torch.Tensor, cell: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """One step, with states of [N, layers, size]. torch exports its own LSTM for one size of batch only."""
    hiddens = []
    cells = []
    layers: Any = lstm.all_weights
    for layer, (from_input, from_hidden, *biases) in enumerate(layers):
        gates = x @ from_input.T + hidden[:, layer] @ from_hidden.T + sum(biases)
        i, f, g, o = gates.chunk(4, dim=1)
        cells.append(f.sigmoid() * cell[:, layer] + i.sigmoid() * g.tanh())
        hiddens.append(x := o.sigmoid() * cells[-1].tanh())
    return torch.stack(hiddens, dim=1), torch.stack(cells, dim=1)
