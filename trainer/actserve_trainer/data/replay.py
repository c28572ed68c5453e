"""A replay buffer (Lin, 1992): the newest steps, raw, to be learnt from many times."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Shape, leaves, mask_size
from actserve_trainer.data.trajectory import Leaves, Trajectory, as_tensor, selected
from actserve_trainer.envs.task import Spaces

_MEGABYTE = 2**20
_FEWEST_STEPS = 16


class Transitions(NamedTuple):
    """B stretches of one or more steps. Observations are [B, frames, ...], oldest first."""

    observations: Leaves
    masks: Tensor
    actions: Leaves
    rewards: Tensor
    """The discounted sum over the stretch."""
    steps: Tensor
    terminated: Tensor
    next_observations: Leaves
    next_masks: Tensor


class Column(NamedTuple):
    shape: Shape
    """Of one step."""
    dtype: torch.dtype


class ReplayBuffer(nn.Module):
    """Steps are numbered as they come, and lie in a ring of rows. A log may keep the first rows for good.

    A step holds one frame of s and of s', in the space's own dtype, and the number of the step before it, from which
    longer histories are put together. `sample` reads no tensor's value, so a CUDA graph can hold it.
    """

    def __init__(self, spaces: Spaces, *, slots: int, frames: int, megabytes: float, device: torch.device) -> None:
        """`slots` is as in `Setup`. On the CPU, memory is only taken as the buffer fills."""
        super().__init__()
        self.frames = frames
        self._observation_leaves = range(len(leaves(spaces.observation_space)))
        self._action_leaves = range(len(leaves(spaces.action_space)))
        layout = self._layout(spaces)
        step_bytes = sum(math.prod(column.shape) * column.dtype.itemsize for column in layout.values())
        self.capacity = int(megabytes * _MEGABYTE) // step_bytes - 1
        if self.capacity < _FEWEST_STEPS:
            raise InvalidInput(
                f"a step takes {step_bytes:,} bytes, so fewer than {_FEWEST_STEPS} fit in"
                f" `buffer_megabytes={megabytes:g}`"
            )
        # The last row takes the steps that are dropped, so that the shapes of a write never depend on the data.
        self.columns = {
            name: torch.empty(self.capacity + 1, *column.shape, dtype=column.dtype, device=device)
            for name, column in layout.items()
        }
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64, device=device))
        """How many steps it has ever taken."""
        self.pinned = nn.Buffer(torch.zeros_like(self.count))
        """So many of the first are never replaced."""
        self.latest = nn.Buffer(torch.full((slots,), -1, device=device))
        """The number of each slot's latest step, or -1 if that ended its episode."""

    def __len__(self) -> int:
        return min(int(self.count), self.capacity)

    def add(self, data: Trajectory, is_log: bool = False) -> Tensor:
        """Takes the valid steps. Gives the number of each step, as [T, N].

        A log's trajectory holds whole episodes, which run on from each slot into the next.
        """
        valid = torch.ones_like(data.terminated) if data.valid is None else data.valid
        if data.lost is not None:  # nothing says what it led to
            valid = valid & ~data.lost
        is_last = data.ended | ~valid
        if is_log:
            numbers = valid.T.flatten().cumsum(0).add_(self.count - 1).view(valid.T.shape).T
            previous = numbers - 1
            previous.masked_fill_(is_last.T.flatten().roll(1).view(valid.T.shape).T, -1)
        else:
            numbers = valid.flatten().cumsum(0).add_(self.count - 1).view(valid.shape)
            open_after = numbers.masked_fill(is_last, -1)
            previous = torch.cat([self.latest[None], open_after[:-1]])
            self.latest.copy_(open_after[-1])
        self.count.add_(valid.sum())

        rows = torch.where(valid & self._is_held(numbers), self._rows(numbers), self.capacity).flatten()
        steps = self._steps_of(data) | {"previous": previous}
        for name, values in steps.items():
            column = self.columns[name]
            column.index_copy_(0, rows, values.reshape(len(rows), *column.shape[1:]).to(column.dtype))
        return numbers

    def pin(self) -> None:
        """Keeps the steps so far for good, and draws half of each sample from them. They must leave room for more."""
        self.pinned.copy_(self.count)

    def sample(self, size: int, generator: torch.Generator, longest: int = 1, discount: float = 1) -> Transitions:
        """Each stretch ends at a random step, and has a random length up to `longest`, if its episode has as many."""
        last = self._random_rows(size, generator)
        if longest == 1:
            return self._transitions(last, last)
        wanted = torch.empty_like(last).random_(1, longest + 1, generator=generator)
        first = last
        rewards = self.columns["rewards"][last]
        steps = torch.ones_like(last)
        for _ in range(longest - 1):
            previous = self.columns["previous"][first]
            grows = self._is_held(previous) & (steps < wanted)
            first = torch.where(grows, self._rows(previous), first)
            rewards = torch.where(grows, self.columns["rewards"][first] + discount * rewards, rewards)
            steps += grows
        return self._transitions(first, last)._replace(rewards=rewards, steps=steps)

    def forget_open_episodes(self) -> None:
        self.latest.fill_(-1)

    def expect(self, arrays: Mapping[str, Any], prefix: str) -> None:
        """Gives `state_dict` the shapes that it had when these arrays were saved from it."""
        self.count.fill_(int(arrays[f"{prefix}count"]))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Only the rows that are in use."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        size = len(self)
        destination |= {prefix + name: column[:size] for name, column in self.columns.items()}

    def _layout(self, spaces: Spaces) -> dict[str, Column]:
        masks = Column((mask_size(spaces.action_space),), torch.bool)
        layout = {
            "masks": masks,
            "next_masks": masks,
            "rewards": Column((), torch.float32),
            "terminated": Column((), torch.bool),
            "previous": Column((), torch.int64),  # -1 for an episode's first step
        }
        for number, (_, leaf) in enumerate(leaves(spaces.observation_space)):
            column = Column(leaf.shape, as_tensor(np.zeros(0, leaf.dtype)).dtype)
            layout[f"observations.{number}"] = column
            layout[f"next_observations.{number}"] = column
        for number, (_, leaf) in enumerate(leaves(spaces.action_space)):
            layout[f"actions.{number}"] = Column(leaf.shape, torch.float32 if isinstance(leaf, Box) else torch.int64)
        return layout

    def _steps_of(self, data: Trajectory) -> dict[str, Tensor]:
        steps = {"rewards": data.rewards, "terminated": data.terminated}
        for number, actions in enumerate(data.actions):
            steps[f"actions.{number}"] = actions
        for number, (seen, final) in enumerate(zip(data.observations, data.final_observations, strict=True)):
            steps[f"observations.{number}"] = seen
            steps[f"next_observations.{number}"] = _successors(data, seen, final)
        if data.masks is None:
            allowed = data.terminated.new_ones(data.rewards.numel(), self.columns["masks"].shape[1])
            return steps | {"masks": allowed, "next_masks": allowed}
        return steps | {"masks": data.masks, "next_masks": _successors(data, data.masks, data.final_masks)}

    def _rows(self, numbers: Tensor) -> Tensor:
        in_ring = self.pinned + (numbers - self.pinned) % (self.capacity - self.pinned)
        return torch.where(numbers < self.pinned, numbers, in_ring)

    def _is_held(self, numbers: Tensor) -> Tensor:
        """False for a step that has been replaced, and for -1."""
        oldest_in_ring = self.count - (self.capacity - self.pinned)
        return (numbers >= 0) & ((numbers < self.pinned) | (numbers >= oldest_in_ring))

    def _random_rows(self, size: int, generator: torch.Generator) -> Tensor:
        draws = self.count.new_empty(size).random_(2**62, generator=generator)
        rows = self.pinned + draws % (self.count.clamp(max=self.capacity) - self.pinned).clamp_(min=1)
        half = size // 2
        rows[:half] = torch.where(self.pinned > 0, draws[:half] % self.pinned.clamp(min=1), rows[:half])
        return rows

    def _transitions(self, first: Tensor, last: Tensor) -> Transitions:
        """From the rows `first`, to what the rows `last` led to. The rewards and steps are those of `last` alone."""
        history = self._history(first)
        next_history = self._history(last)[:, 1:]
        observations = []
        next_observations = []
        for number in self._observation_leaves:
            seen = self.columns[f"observations.{number}"]
            newest = self.columns[f"next_observations.{number}"].index_select(0, last)
            observations.append(seen[history])
            next_observations.append(torch.cat([seen[next_history], newest[:, None]], 1))
        return Transitions(
            observations=observations,
            masks=self.columns["masks"][first],
            actions=selected([self.columns[f"actions.{number}"] for number in self._action_leaves], first),
            rewards=self.columns["rewards"][last],
            steps=torch.ones_like(last),
            terminated=self.columns["terminated"][last],
            next_observations=next_observations,
            next_masks=self.columns["next_masks"][last],
        )

    def _history(self, rows: Tensor) -> Tensor:
        """[B, frames] rows. The oldest step of an episode that is held stands for those before it."""
        history = [rows]
        for _ in range(self.frames - 1):
            previous = self.columns["previous"][history[-1]]
            history.append(torch.where(self._is_held(previous), self._rows(previous), history[-1]))
        return torch.stack(history[::-1], 1)


def _successors(data: Trajectory, values: Tensor, finals: Tensor | None) -> Tensor:
    """What each step led to, as [T × N, ...]. A step repeats its own where that is unknown, as after termination."""
    own = values.flatten(0, 1)
    finals = own.index_select(0, data.final_indices) if finals is None else finals.to(own.dtype)
    following = own.roll(-values.shape[1], 0).index_copy_(0, data.final_indices, finals)
    return torch.where(data.terminated.reshape(-1, *[1] * (own.ndim - 1)), own, following)
