"""A policy network whose critic sees more than its actor (Pinto et al., 2018).

the policy's entries -> features -+-> actor
                                  +-> critic -> value
the critic's entries -> features -+
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from actserve_policy.spaces import Space
from actserve_trainer.data.trajectory import Leaves, State, Trajectory, flat
from actserve_trainer.envs.task import Spaces
from actserve_trainer.networks.batch import Batch
from actserve_trainer.networks.encoders import BuiltInEncoder
from actserve_trainer.networks.layers import HiddenLayers, orthogonal
from actserve_trainer.networks.layout import ObservationLayout
from actserve_trainer.networks.modules import Linear
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.networks.preprocessing import Preprocessor
from actserve_trainer.settings.critic_only import divide
from actserve_trainer.settings.networks import ActorCriticSettings


@dataclass(frozen=True)
class _PolicySpaces:
    observation_space: Space
    action_space: Space
    needs_normalizing: bool


class AsymmetricNetwork(PolicyNetwork):
    """It acts and learns on whole observations. `forward`, which is exported, takes the policy's and gives no value.

    In a batch, the critic's own inputs follow the policy's, and so do its features.
    """

    def __init__(self, spaces: Spaces, settings: ActorCriticSettings, value_gain: float) -> None:
        division = divide(spaces.observation_space, settings.critic_only)
        policy_spaces = _PolicySpaces(division.policy_space, spaces.action_space, spaces.needs_normalizing)
        super().__init__(policy_spaces, settings, value_gain)
        self.exports_value = False
        self.division = division
        self.policy_inputs = len(self.preprocessor.history_names)
        self.policy_width = self.encoder.width + (self.memory.size if self.memory else 0)

        layout = ObservationLayout(division.critic_space, settings)
        self.critic_preprocessor = Preprocessor(layout, 1, settings.normalize_observations or spaces.needs_normalizing)
        self.critic_encoder = BuiltInEncoder(layout, 1)
        widths = [self.policy_width + self.critic_encoder.width, *settings.hidden]
        self.critic: HiddenLayers = HiddenLayers(widths, settings.activation)
        self.critic_output = orthogonal(Linear(widths[-1], 1), value_gain)
        self.eval()

    def act(
        self, observations: Leaves, masks: Tensor | None, state: State, noise: Tensor | None = None
    ) -> tuple[Leaves, State]:
        return super().act([observations[index] for index in self.division.policy_leaves], masks, state, noise)

    def prepare(self, data: Trajectory) -> tuple[Batch, list[Tensor]]:
        batch, final_inputs = super().prepare(_only(data, self.division.policy_leaves))
        inputs, more_final_inputs = self.critic_preprocessor.unroll(_only(data, self.division.critic_leaves))
        return batch._replace(inputs=batch.inputs + inputs), final_inputs + more_final_inputs

    @torch.inference_mode()
    def observe(self, data: Trajectory, batch: Batch) -> None:
        super().observe(_only(data, self.division.policy_leaves), self._policy_part(batch))
        self.critic_preprocessor.observe(flat(_only(data, self.division.critic_leaves).observations))

    def _unrolled_features(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        features, memories = super()._unrolled_features(self._policy_part(batch))
        return self._with_critic_features(features, batch.inputs), memories

    def _features(self, inputs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features, memory = super()._features(inputs[: self.policy_inputs], memory)
        return self._with_critic_features(features, inputs), memory

    def _actor_and_critic(self, features: Tensor) -> tuple[Tensor, Tensor]:
        values = self.critic_output.forward(self.critic.forward(features)).view(-1)
        return self._actor_outputs(features[:, : self.policy_width]), values

    def _policy_part(self, batch: Batch) -> Batch:
        return batch._replace(inputs=batch.inputs[: self.policy_inputs])

    def _with_critic_features(self, features: Tensor, inputs: list[Tensor]) -> Tensor:
        """Appends the critic's own features. When the policy acts there are no such inputs."""
        critic_inputs = inputs[self.policy_inputs :]
        return torch.cat([features, self.critic_encoder.forward(critic_inputs)], 1) if critic_inputs else features


def _only(data: Trajectory, indices: list[int]) -> Trajectory:
    """With only these leaves of its observations."""
    return data._replace(
        observations=[data.observations[index] for index in indices],
        final_observations=[data.final_observations[index] for index in indices],
    )
