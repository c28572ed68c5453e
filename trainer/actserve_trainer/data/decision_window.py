"""The decisions that a bandit learns from: all since the rewards last changed, up to a limit."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from actserve_policy.spaces import Space, leaves
from actserve_trainer.data.trajectory import Leaves, as_tensor, selected


class DecisionWindow(nn.Module):
    """Decisions are numbered as they come, and number i lies in row i % capacity."""

    def __init__(self, observation_space: Space, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.observations: Leaves = []
        for number, (_, leaf) in enumerate(leaves(observation_space)):
            self.observations.append(as_tensor(np.zeros((capacity, *leaf.shape), leaf.dtype)))
            self.register_buffer(f"observations_{number}", self.observations[-1])
        self.choices = nn.Buffer(as_tensor(np.zeros(capacity, np.int64)))
        """The actions, counted from 0."""
        self.rewards = nn.Buffer(as_tensor(np.zeros(capacity, np.float32)))
        self.errors = nn.Buffer(as_tensor(np.zeros(capacity, np.float32)))
        """Each reward, less what the model last predicted for it."""
        self.start = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.end = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def __len__(self) -> int:
        return int(self.end - self.start)

    def add(self, observations: Leaves, choices: Tensor, rewards: Tensor, errors: Tensor) -> None:
        size = min(len(self) + len(rewards), self.capacity)
        self.end.add_(len(rewards))
        self.keep_newest(size)
        rows = self.newest(len(rewards))
        columns = *self.observations, self.choices, self.rewards, self.errors
        for column, values in zip(columns, (*observations, choices, rewards, errors), strict=True):
            column[rows] = values[len(values) - len(rows) :].to(column.dtype)

    def keep_newest(self, count: int) -> None:
        self.start.copy_(self.end - count)

    def newest(self, count: float = math.inf) -> Tensor:
        """The rows of the newest `count` decisions, oldest first."""
        end = int(self.end)
        return torch.arange(end - int(min(count, len(self))), end) % self.capacity

    def random_rows(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return torch.randint(int(self.start), int(self.end), shape, generator=generator) % self.capacity

    def observations_at(self, rows: Tensor) -> Leaves:
        return selected(self.observations, rows)
