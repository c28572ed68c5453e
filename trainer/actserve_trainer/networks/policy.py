"""The network that is trained and exported.

observation -> preprocessor -> encoder -> memory, if any -+-> actor -> a head for each leaf of the action
                                                          +-> critic -> value

Inner modules are called by their `forward`: at these sizes, looking for hooks takes a tenth of a step's time.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from actserve_policy.description import output_for
from actserve_trainer.data.trajectory import Leaves, State, Trajectory, flat
from actserve_trainer.envs.task import Spaces
from actserve_trainer.networks.batch import Batch, Prediction
from actserve_trainer.networks.encoders import BuiltInEncoder
from actserve_trainer.networks.heads import ActionHeads
from actserve_trainer.networks.layers import HiddenLayers, orthogonal
from actserve_trainer.networks.layout import ObservationLayout
from actserve_trainer.networks.memory import Recurrent
from actserve_trainer.networks.modules import Linear, Parent
from actserve_trainer.networks.preprocessing import Preprocessor
from actserve_trainer.networks.user_encoder import UserEncoder
from actserve_trainer.settings.networks import NetworkSettings

MEMORY = "memory"
"""The entry of a state that holds the recurrent layer's."""
_ACTOR_GAIN = 0.01  # all actions start about equally likely


class PolicyNetwork(Parent):
    def __init__(self, spaces: Spaces, settings: NetworkSettings, value_gain: float = 0.1) -> None:
        """`value_gain` scales the critic's first output weights. At 0.1, all states start about equally good."""
        super().__init__()
        self.output = output_for(spaces.action_space)
        """What the exported outputs mean."""
        self.exports_value = settings.has_value
        self.layout = ObservationLayout(spaces.observation_space, settings)
        normalize = settings.normalize_observations or spaces.needs_normalizing
        self.preprocessor = Preprocessor(self.layout, settings.frames, normalize)
        self.encoder: BuiltInEncoder | UserEncoder
        if settings.encoder:
            self.encoder = UserEncoder(settings.encoder, spaces.observation_space, self.layout, settings.frames)
        else:
            self.encoder = BuiltInEncoder(self.layout, settings.frames)
        self.memory = Recurrent(settings.memory, self.encoder.width, settings.memory_size) if settings.memory else None

        widths = [self.encoder.width + (self.memory.size if self.memory else 0), *settings.hidden]
        self.heads = ActionHeads(spaces.action_space, settings.initial_std, settings.scale_actions)
        self.actor = HiddenLayers(widths, settings.activation)
        self.actor_output = orthogonal(Linear(widths[-1], self.heads.width), _ACTOR_GAIN)
        self.critic = HiddenLayers(widths, settings.activation) if settings.network == "separate" else None
        """Without layers of its own, the critic shares the actor's."""
        self.critic_output = orthogonal(Linear(widths[-1], 1), value_gain)
        self.value_unit = nn.Buffer(torch.ones(()))
        """The critic's unit, in the environment's rewards."""
        self.eval()

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves out the methods that `--compile` has set, since they would still run this network."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {name: held for name, held in state.items() if not inspect.isfunction(held)}

    def initial_state(self, episodes: int) -> State:
        state = self.preprocessor.initial_state(episodes, self.value_unit.device)
        if self.memory:
            state[MEMORY] = self.value_unit.new_zeros(episodes, self.memory.state_size)
        return state

    def step(self, observations: Leaves, state: State) -> tuple[Tensor, State]:
        """One step of a batch of episodes: the features that the actor and the critic take, and the next state."""
        inputs, next_state = self.preprocessor.forward(observations, state)
        features, memory = self._features(inputs, state.get(MEMORY))
        return features, (next_state if memory is None else next_state | {MEMORY: memory})

    def act(
        self, observations: Leaves, masks: Tensor | None, state: State, noise: Tensor | None = None
    ) -> tuple[Leaves, State]:
        """Unclipped actions and the next state. With noise from `heads.noise` they are drawn, and otherwise greedy."""
        features, next_state = self.step(observations, state)
        outputs = self._actor_outputs(features)
        return self.heads.choose(outputs if noise is None else outputs + noise, masks), next_state

    def forward(self, *arguments: Tensor) -> dict[str, Tensor]:
        """A bundle's graph: from the leaves of some observations and then their state, to its outputs by name."""
        leaves = len(self.layout.leaves)
        state = dict(zip(self.initial_state(0), arguments[leaves:], strict=True))
        features, next_state = self.step(list(arguments[:leaves]), state)
        if self.exports_value:
            actor_outputs, values = self._actor_and_critic(features)
            outputs = self.heads.exported(actor_outputs) | {"value": values * self.value_unit}
        else:
            outputs = self.heads.exported(self._actor_outputs(features))
        return outputs | {f"next_state.{name}": tensor for name, tensor in next_state.items()}

    def prepare(self, data: Trajectory) -> tuple[Batch, list[Tensor]]:
        """The batch to learn from, and the preprocessed final observations, which `next_values` takes."""
        inputs, final_inputs = self.preprocessor.unroll(data)
        keep = None
        if self.memory:  # the first state has been cleared already, where need be
            keep = nn.functional.pad((~data.ended[:-1]).float(), (0, 0, 1, 0), value=1)[..., None]
        batch = Batch(
            inputs=inputs,
            masks=None if data.masks is None else data.masks.flatten(0, 1),
            actions=flat(data.actions),
            valid=None if data.valid is None else data.valid.flatten(),
            first_memory=data.first_state.get(MEMORY),
            keep=keep,
        )
        return batch, final_inputs

    def predict(self, batch: Batch) -> Prediction:
        features, memories = self._unrolled_features(batch)
        outputs, values = self._actor_and_critic(features)
        likelihood = self.heads.likelihood(outputs, batch.masks, batch.actions)
        return Prediction(
            log_probs=likelihood.log_probs,
            values=values,
            entropy=batch.mean(likelihood.entropies),
            overshoot=0.0 if likelihood.overshoots is None else batch.mean(likelihood.overshoots),
            memories=memories,
        )

    def log_probs(self, batch: Batch) -> Tensor:
        """For cloning, which has no use for the critic."""
        features, _ = self._unrolled_features(batch)
        return self.heads.likelihood(self._actor_outputs(features), batch.masks, batch.actions).log_probs

    @torch.no_grad()
    def next_values(self, data: Trajectory, final_inputs: list[Tensor], prediction: Prediction) -> Tensor:
        """[T, N]: V(s') of each step. After a time limit, s' and its memory are the truncated episode's."""
        memories = prediction.memories
        memory = None if memories is None else memories.index_select(0, data.final_indices)
        features, _ = self._features(final_inputs, memory)
        hidden = self.actor.forward(features) if self.critic is None else self.critic.forward(features)
        final_values = self.critic_output.forward(hidden).view(-1)
        following = prediction.values.roll(-data.rewards.shape[1])
        return following.index_copy_(0, data.final_indices, final_values).view_as(data.rewards)

    @torch.inference_mode()
    def observe(self, data: Trajectory, batch: Batch) -> None:
        """Updates the running statistics. Call it after the update, since it changes the policy that acted."""
        self.preprocessor.observe(flat(data.observations))
        if isinstance(self.encoder, UserEncoder):
            self.encoder.observe(batch.inputs)

    def _features(self, inputs: list[Tensor], memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        features = self.encoder.forward(inputs)
        if memory is None or not self.memory:
            return features, None
        remembered, memory = self.memory(features, memory)
        return torch.cat([features, remembered], 1), memory

    def _unrolled_features(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """The features of each step, and the recurrent state after it."""
        features = self.encoder.forward(batch.inputs)
        if batch.first_memory is None or batch.keep is None or not self.memory:
            return features, None
        sequences = features.reshape(*batch.keep.shape[:2], -1)
        remembered, memories = self.memory.unroll(sequences, batch.first_memory, batch.keep)
        return torch.cat([features, remembered.flatten(0, 1)], 1), memories.flatten(0, 1)

    def _actor_outputs(self, features: Tensor) -> Tensor:
        return self.actor_output.forward(self.actor.forward(features))

    def _actor_and_critic(self, features: Tensor) -> tuple[Tensor, Tensor]:
        actor_hidden = self.actor.forward(features)
        critic_hidden = actor_hidden if self.critic is None else self.critic.forward(features)
        return self.actor_output.forward(actor_hidden), self.critic_output.forward(critic_hidden).view(-1)
