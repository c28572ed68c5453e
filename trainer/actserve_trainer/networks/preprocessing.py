"""From raw observations to what an encoder takes. Nothing here has a gradient, so an update does it only once."""

import torch
from torch import Tensor

from actserve_trainer.data.trajectory import Leaves, State, Trajectory, flat, restarted, selected
from actserve_trainer.networks.layout import Image, ObservationLayout
from actserve_trainer.networks.modules import Parent
from actserve_trainer.networks.rows import Rows

STARTED = "started"
"""The entry of a state that is 0 before an episode's first step, and 1 after it."""


class Preprocessor(Parent):
    """Gives the features of the row, if there is one, and then each image as uint8 [N, channels, height, width].

    With several frames, each of those holds them side by side along axis 1, oldest first.
    """

    def __init__(self, layout: ObservationLayout, frames: int, normalize: bool) -> None:
        super().__init__()
        self.layout = layout
        self.frames = frames
        self.rows = Rows(layout, normalize) if layout.elements else None
        self.history_names = ["frames.rows"] if layout.elements else []
        self.history_names += [f"frames.image{number}" for number in range(len(layout.images))]

    def initial_state(self, episodes: int, device: torch.device) -> State:
        earlier = self.frames - 1
        if not earlier:
            return {}
        histories = []
        if self.rows:
            width = earlier * self.layout.elements
            histories.append(torch.zeros(episodes, width, dtype=self.rows.dtype, device=device))
        for image in self.layout.images:
            channels, height, width = image.shape
            histories.append(torch.zeros(episodes, earlier * channels, height, width, dtype=torch.uint8, device=device))
        state = dict(zip(self.history_names, histories, strict=True))
        return state | {STARTED: torch.zeros(episodes, 1, device=device)}

    def forward(self, observations: Leaves, state: State) -> tuple[list[Tensor], State]:
        """One step of a batch of episodes: the inputs, and the frames for the next step."""
        rows = self.rows
        inputs = [rows.pack(observations)] if rows else []
        inputs += [_channels_first(observations[image.leaf], image) for image in self.layout.images]
        if self.frames == 1:
            return ([rows.forward(inputs[0]), *inputs[1:]] if rows else inputs), {}

        stacks = []
        next_state = {}
        for name, newest in zip(self.history_names, inputs, strict=True):
            stacks.append(_stack_frames(state[name], newest, state[STARTED] > 0))
            next_state[name] = stacks[-1][:, newest.shape[1] :]
        next_state[STARTED] = torch.ones_like(state[STARTED])
        if rows:
            features = rows(stacks[0].reshape(-1, self.layout.elements))
            stacks[0] = features.reshape(-1, self.frames * features.shape[1])
        return stacks, next_state

    def unroll(self, data: Trajectory) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs for all steps, as [T × N, ...], and those for the final observations."""
        if self.frames == 1:
            return self.forward(flat(data.observations), {})[0], self.forward(data.final_observations, {})[0]
        state = data.first_state
        steps = []
        states_after = []
        for step, ended in enumerate(data.ended):
            inputs, state = self([leaf[step] for leaf in data.observations], state)
            steps.append(inputs)
            states_after.append(list(state.values()))
            state = restarted(state, ended)
        final_state = selected(_concatenated(states_after), data.final_indices)
        final_inputs, _ = self.forward(data.final_observations, dict(zip(state, final_state, strict=True)))
        return _concatenated(steps), final_inputs

    def of_stacks(self, stacks: Leaves) -> list[Tensor]:
        """The inputs for steps whose frames are given whole, as [N, frames, ...]."""
        observations = flat(stacks)
        inputs = [self.rows.forward(self.rows.pack(observations))] if self.rows else []
        inputs += [_channels_first(observations[image.leaf], image) for image in self.layout.images]
        return [frames.reshape(len(stacks[0]), -1, *frames.shape[2:]) for frames in inputs]

    def observe(self, observations: Leaves) -> None:
        """Takes a batch into the running statistics."""
        if self.rows:
            self.rows.observe(self.rows.pack(observations))


def _channels_first(pixels: Tensor, image: Image) -> Tensor:
    if image.channels_last:
        pixels = pixels.movedim(-1, -3)
    return pixels.to(torch.uint8).reshape(-1, *image.shape)


def _stack_frames(history: Tensor, newest: Tensor, started: Tensor) -> Tensor:
    """An episode's first frame stands for those before it."""
    ones = [1] * (newest.ndim - 2)
    padding = newest.repeat(1, history.shape[1] // newest.shape[1], *ones)
    return torch.cat([torch.where(started.view(-1, 1, *ones), history, padding), newest], 1)


def _concatenated(steps: list[list[Tensor]]) -> list[Tensor]:
    return [torch.cat(parts) for parts in zip(*steps, strict=True)]
