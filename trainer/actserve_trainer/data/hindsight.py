"""Hindsight experience replay (Andrychowicz et al., 2017): a step is replayed as if its goal had been one that its
episode went on to reach. So even an episode that failed shows how to succeed at something.
"""

from typing import Any

import torch
from torch import Tensor, nn

from actserve_trainer.data.replay import Column, ReplayBuffer, Transitions
from actserve_trainer.data.trajectory import Trajectory, as_tensor
from actserve_trainer.envs.goals import Goals
from actserve_trainer.envs.task import Spaces

_GOALS = 8
"""Drawn for each step, once its episode has ended."""
_REAL_GOALS = 2
"""As many draws keep the real goal, so four in five are relabelled, as in the paper."""


class HindsightBuffer(ReplayBuffer):
    def __init__(self, spaces: Spaces, goals: Goals, generator: torch.Generator, **sizes: Any) -> None:
        super().__init__(spaces, **sizes)
        self.goals = goals
        self._generator = generator
        self.largest_reward = nn.Buffer(self.count.new_zeros((), dtype=torch.float32))
        """The largest size of a relabelled reward."""

    def add(self, data: Trajectory, is_log: bool = False) -> Tensor:
        numbers = super().add(data, is_log)
        ended = data.ended if data.valid is None else data.ended & data.valid
        for last in numbers[ended]:
            self._relabel(self._episode(last))
        return numbers

    def sample(self, size: int, generator: torch.Generator, longest: int = 1, discount: float = 1) -> Transitions:
        """Single steps, whatever `longest` is: the steps after one did not aim at its new goal."""
        rows = self._random_rows(size, generator)
        batch = self._transitions(rows, rows)
        draws = torch.empty_like(rows).random_(_GOALS + _REAL_GOALS, generator=generator)
        chosen = draws % _GOALS
        goal_rows = self.columns["goal_rows"][rows, chosen]
        relabelled = (draws < _GOALS) & (goal_rows >= 0)

        goals = self._reached[goal_rows.clamp(min=0)][:, None]
        for observations in batch.observations, batch.next_observations:
            desired = observations[self.goals.desired]
            is_replaced = relabelled.view(-1, *[1] * (desired.ndim - 1))
            observations[self.goals.desired] = torch.where(is_replaced, goals.to(desired.dtype), desired)
        return batch._replace(
            rewards=torch.where(relabelled, self.columns["goal_rewards"][rows, chosen], batch.rewards),
            terminated=torch.where(relabelled, self.columns["goal_terminated"][rows, chosen], batch.terminated),
        )

    @property
    def _reached(self) -> Tensor:
        """The goal that each row's step achieved."""
        return self.columns[f"next_observations.{self.goals.achieved}"]

    def _layout(self, spaces: Spaces) -> dict[str, Column]:
        return super()._layout(spaces) | {
            "goal_rows": Column((_GOALS,), torch.int64),  # of the steps that reached them, or -1
            "goal_rewards": Column((_GOALS,), torch.float32),
            "goal_terminated": Column((_GOALS,), torch.bool),
        }

    def _steps_of(self, data: Trajectory) -> dict[str, Tensor]:
        zeros = data.rewards.new_zeros(data.rewards.numel(), _GOALS)
        return super()._steps_of(data) | {"goal_rows": zeros - 1, "goal_rewards": zeros, "goal_terminated": zeros}

    def _episode(self, last: Tensor) -> Tensor:
        """The rows of the episode that ended with this step, oldest first.

        A step that terminated is left out, and so keeps its goal: what it achieved is not known.
        """
        latest_first = [last.new_empty(0)]
        number = last[None]
        while self._is_held(number):
            latest_first.append(self._rows(number))
            number = self.columns["previous"][latest_first[-1]]
        rows = torch.cat(latest_first[::-1])
        return rows[~self.columns["terminated"][rows]]

    def _relabel(self, rows: Tensor) -> None:
        """The paper's "future" strategy: each goal is what this step or a later one achieved."""
        if not len(rows):
            return
        times = torch.arange(len(rows), device=rows.device)[:, None]
        draws = rows.new_empty(len(rows), _GOALS).random_(2**62, generator=self._generator)
        goal_rows = rows[times + draws % (len(rows) - times)]
        achieved = self._reached[rows.repeat_interleave(_GOALS)]
        desired = self._reached[goal_rows.flatten()]
        verdicts = self.goals.judge(achieved.numpy(force=True), desired.numpy(force=True))

        rewards = as_tensor(verdicts.rewards, rows.device).view_as(goal_rows)
        self.columns["goal_rows"][rows] = goal_rows
        self.columns["goal_rewards"][rows] = rewards
        self.columns["goal_terminated"][rows] = as_tensor(verdicts.terminated, rows.device).view_as(goal_rows)
        self.largest_reward.clamp_(min=rewards.abs().max())
