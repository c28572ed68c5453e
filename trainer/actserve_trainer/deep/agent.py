"""The agent: encoders, an optional memory, and the actor and the critic on top of those."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn

from actserve_policy.spaces import Box, mask_size
from actserve_trainer.deep.distributions import Categorical, Gaussian
from actserve_trainer.deep.encoders import IMAGE_FEATURES, ImageEncoder, RowEncoder, orthogonal_
from actserve_trainer.deep.memory import Recurrent, stack_frames
from actserve_trainer.deep.observations import ObservationLayout, Observations, Packer
from actserve_trainer.deep.perceptron import Layer, Perceptron
from actserve_trainer.envs.task import Spaces
from actserve_trainer.settings.networks import DeepSettings

State: TypeAlias = dict[str, Tensor]
"""What a batch of episodes carries from step to step, under the names that a bundle gives it. It may be empty."""

MEMORY, STARTED = "memory", "started"


def encoded_width(layout: ObservationLayout, settings: DeepSettings) -> int:
    return layout.features * settings.frames + IMAGE_FEATURES * len(layout.images)


def head_widths(spaces: Spaces, layout: ObservationLayout, settings: DeepSettings) -> list[tuple[int, ...]]:
    """The layers of the actor, and of the critic. A shared network has the value as its last output."""
    trunk = (encoded_width(layout, settings) + (settings.memory_size if settings.memory else 0), *settings.hidden)
    actions = mask_size(spaces.action_space) or math.prod(spaces.action_space.shape)
    return [(*trunk, actions + 1)] if settings.network == "shared" else [(*trunk, actions), (*trunk, 1)]


def _flatten(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Moves parameters into one vector, which a few calls can then clip and step."""
    vector = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(vector, parameters)
    return vector


class Agent(nn.Module):
    def __init__(self, spaces: Spaces, settings: DeepSettings, device: torch.device) -> None:
        super().__init__()
        self.settings, space = settings, spaces.action_space
        layout = self.layout = ObservationLayout(spaces.observation_space, settings)
        self.pack = Packer(layout, device)
        normalize = settings.normalize_observations or spaces.needs_normalizing
        self.rows = RowEncoder(layout, normalize, device)
        with torch.random.fork_rng(devices=[]):  # torch's layers draw first weights from the global generator
            self.images = [ImageEncoder(c * settings.frames, h, w).to(device) for _, (c, h, w), _ in layout.images]
            inputs = encoded_width(layout, settings)
            self.memory = (
                Recurrent(settings.memory, inputs, settings.memory_size).to(device) if settings.memory else None
            )
        heads = [Perceptron(widths, settings.activation).to(device) for widths in head_widths(spaces, layout, settings)]
        self.actor, self.critic = heads[0], heads[1] if heads[1:] else None
        self.distribution = Gaussian(space, device) if isinstance(space, Box) else Categorical(space, device)
        self._trunk = [p for module in (*self.images, self.memory) if module for p in module.parameters()]
        self.groups = {"actor": [self.actor.vector, *self.distribution.parameters(), *self._trunk]}
        """Each has its own learning rate, and its gradient is clipped apart."""
        if self.critic:
            self.groups["critic"] = [self.critic.vector]
        self.vector = _flatten([parameter for group in self.groups.values() for parameter in group])
        ends = list(accumulate((sum(map(torch.numel, group)) for group in self.groups.values()), initial=0))
        self.parts = {name: slice(*span) for name, span in zip(self.groups, pairwise(ends), strict=True)}
        """Where each group lies in the vector."""
        self.reward_scale = torch.ones((), device=device)
        """The critic's unit, in the environment's rewards."""
        self._keep_all = torch.ones(1, 1, 1, device=device)
        self.value_head = Layer(*(part[-1:] for part in heads[-1].layers[-1]))
        self._shapes: dict[str, tuple[int, ...]] = {"frames.rows": (layout.elements,)} if layout.elements else {}
        self._shapes |= {f"frames.image{i}": image.shape for i, image in enumerate(layout.images)}

    def initialize(self, generator: torch.Generator, value_gain: float) -> None:
        self.actor.initialize(generator)
        self.actor.layers[-1].weight[: self.distribution.width] *= 0.01  # all actions start about equally likely
        if isinstance(self.distribution, Gaussian):
            self.distribution.log_std.fill_(math.log(self.settings.initial_std))
        if self.critic:
            self.critic.initialize(generator)
        self.value_head.weight.mul_(value_gain)
        for parameter in self._trunk:
            parameter.zero_()
        for weight in (parameter for image in self.images for parameter in image.parameters() if parameter.ndim > 1):
            orthogonal_(weight, generator)
        if self.memory:
            self.memory.initialize(generator)

    def policy_tensors(self) -> dict[str, Tensor]:
        """All that decides an action or a value."""
        scaling = {"features.mean": self.rows.mean, "features.scale": self.rows.scale}
        return (
            {name: self.vector[part] for name, part in self.parts.items()}
            | {"reward_scale": self.reward_scale}
            | scaling
        )

    def statistics(self) -> dict[str, Tensor]:
        return self.pack.tensors() | self.rows.moments.tensors("seen")

    def observe(self, rows: Tensor) -> None:
        """Takes rows into the ranges seen, and into the normalisation."""
        rows = rows.T.contiguous().T  # column-major, as reductions are several times quicker along memory
        self.pack.observe(rows)
        self.rows.observe(rows)

    def initial_state(self, episodes: int) -> State:
        zeros, earlier, state = self.reward_scale.new_zeros, self.settings.frames - 1, {}
        if earlier:
            for name, shape in self._shapes.items():
                dtype = torch.uint8 if shape[1:] else torch.float32
                state[name] = zeros(episodes, earlier * shape[0], *shape[1:], dtype=dtype)
            state[STARTED] = zeros(episodes, 1)
        if self.memory:
            state[MEMORY] = zeros(episodes, self.memory.state_size)
        return state

    def step(self, observations: Observations, state: State) -> tuple[list[Tensor], Tensor, State]:
        """One step of a batch of episodes: the inputs of `forward`, what the heads take, and the next state."""
        (rows, *images), next_state = observations, {}
        if (frames := self.settings.frames) > 1:
            started, stacks = state[STARTED] > 0, []
            for name, newest in zip(self._shapes, observations if self.layout.elements else images, strict=True):
                stacks.append(stack_frames(state[name], newest, started))
                next_state[name] = stacks[-1][:, newest.shape[1] :]
            next_state[STARTED] = torch.ones_like(state[STARTED])
            if self.layout.elements:
                rows = self.rows(stacks.pop(0).view(len(rows) * frames, -1)).view(len(rows), -1)
            inputs = [rows, *stacks]
        else:
            inputs = [self.rows(rows), *images]
        x = self._encode(inputs)
        if MEMORY in state and self.memory:
            remembered, next_state[MEMORY] = self.memory.forward(x[None], state[MEMORY], self._keep_all)
            x = torch.cat([x, remembered[0]], 1)
        return inputs, x, next_state

    def forward(self, inputs: list[Tensor], memory: Tensor | None, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        """The policy's outputs and the values, for T steps of N sequences that lie flat, step after step.

        `memory` is the state at the start of each sequence, and `keep` is as in `Recurrent`.
        """
        x = self._encode(inputs)
        if memory is not None and keep is not None and self.memory:
            remembered, _ = self.memory(x.view(-1, len(memory), x.shape[1]), memory, keep)
            x = torch.cat([x, remembered.flatten(0, 1)], 1)
        output, critic = self.actor(x), self.critic
        return (output, critic(x).view(-1)) if critic else (output[:, :-1], output[:, -1])

    def _encode(self, inputs: list[Tensor]) -> Tensor:
        if not self.images:
            return inputs[0]
        return torch.cat(
            [inputs[0], *(image(pixels) for image, pixels in zip(self.images, inputs[1:], strict=True))], 1
        )

    def policy(self, x: Tensor) -> Tensor:
        output = self.actor.forward(x)
        return output[:, :-1] if self.settings.network == "shared" else output

    def value(self, x: Tensor) -> Tensor:
        return (self.critic or self.actor).forward(x)[:, -1]

    def outputs(self, arguments: Sequence[Tensor]) -> dict[str, Tensor]:
        """What the exported graph must give for the leaves of some observations, followed by their state."""
        leaves = len(self.layout.leaves)
        state = dict(zip(self.initial_state(0), arguments[leaves:], strict=True))
        _, x, next_state = self.step(self.pack(arguments[:leaves]), state)
        outputs = self.distribution.outputs(self.policy(x))
        if self.settings.has_value:
            outputs["value"] = self.value(x) * self.reward_scale
        return outputs | {f"next_state.{name}": tensor for name, tensor in next_state.items()}
