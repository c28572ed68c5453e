"""From raw observations to what an encoder takes. Nothing here has a gradient, so an update does it only once."""

import torch
from torch import Tensor

from actserve_trainer.data.trajectory import Leaves, State, Trajectory, flat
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
        frames = self._frames(observations)
        if self.frames == 1:
            return self._inputs(frames), {}

        stacks = []
        next_state = {}
        for name, newest in zip(self.history_names, frames, strict=True):
            stacks.append(_stack_frames(state[name], newest, state[STARTED] > 0))
            next_state[name] = stacks[-1][:, newest.shape[1] :]
        next_state[STARTED] = torch.ones_like(state[STARTED])
        return self._inputs(stacks), next_state

    def unroll(self, data: Trajectory) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs for all steps, as [T × N, ...], and those for the final observations."""
        frames = self._frames(flat(data.observations))
        if self.frames == 1:
            return self._inputs(frames), self.forward(data.final_observations, {})[0]

        indices = _frame_indices(data, self.frames)
        stacks = []
        final_state = {STARTED: data.rewards.new_ones(len(data.final_indices), 1)}
        for name, newest in zip(self.history_names, frames, strict=True):
            timeline = torch.cat([*data.first_state[name].chunk(self.frames - 1, 1), newest])
            stacks.append(self._side_by_side(timeline.index_select(0, indices)))
            final_state[name] = stacks[-1][:, newest.shape[1] :].index_select(0, data.final_indices)
        return self._inputs(stacks), self.forward(data.final_observations, final_state)[0]

    def of_stacks(self, stacks: Leaves) -> list[Tensor]:
        """The inputs for steps whose frames are given whole, as [N, frames, ...]."""
        return self._inputs([self._side_by_side(frames) for frames in self._frames(flat(stacks))])

    def observe(self, observations: Leaves) -> None:
        """Takes a batch into the running statistics."""
        if self.rows:
            self.rows.observe(self.rows.pack(observations))

    def _frames(self, observations: Leaves) -> list[Tensor]:
        """The row and the images, as a state keeps them."""
        rows = [self.rows.pack(observations)] if self.rows else []
        return rows + [_channels_first(observations[image.leaf], image) for image in self.layout.images]

    def _inputs(self, stacks: list[Tensor]) -> list[Tensor]:
        """Turns the rows into features. Images stay as they are."""
        rows = self.rows
        if not rows:
            return stacks
        if self.frames == 1:
            return [rows.forward(stacks[0]), *stacks[1:]]
        features = rows.forward(stacks[0].reshape(-1, self.layout.elements))
        return [self._side_by_side(features), *stacks[1:]]

    def _side_by_side(self, frames: Tensor) -> Tensor:
        """From [N × frames, width, ...] to [N, frames × width, ...]."""
        return frames.reshape(-1, self.frames * frames.shape[1], *frames.shape[2:])


def _channels_first(pixels: Tensor, image: Image) -> Tensor:
    if image.channels_last:
        pixels = pixels.movedim(-1, -3)
    return pixels.to(torch.uint8).reshape(-1, *image.shape)


def _stack_frames(history: Tensor, newest: Tensor, started: Tensor) -> Tensor:
    """An episode's first frame stands for those before it."""
    ones = [1] * (newest.ndim - 2)
    padding = newest.repeat(1, history.shape[1] // newest.shape[1], *ones)
    return torch.cat([torch.where(started.view(-1, 1, *ones), history, padding), newest], 1)


def _frame_indices(data: Trajectory, frames: int) -> Tensor:
    """[T × N × frames]: where each step's frames lie among those of the first state and then those of all steps."""
    steps, slots = data.ended.shape
    device = data.ended.device
    times = torch.arange(steps + frames - 1, device=device).unfold(0, frames, 1)
    begins = torch.cat([data.first_state[STARTED].T == 0, data.ended[:-1]])
    episode_starts = (begins * times[:, -1:]).cummax(0).values
    frame_times = torch.maximum(times[:, None], episode_starts[..., None])
    return (frame_times * slots + torch.arange(slots, device=device)[:, None]).flatten()
