"""What a run needs from an algorithm for networks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Spaces, Task
from actserve_trainer.networks.modules import Parent
from actserve_trainer.networks.policy import PolicyNetwork

CLONE_STD = 0.2
"""The standard deviation with which a cloned policy starts to explore, where the bounds are -1 and 1."""
_UPDATES_ON_A_LOG = 40
_MOST_PASSES = 8


class Setup(NamedTuple):
    """What an algorithm is made from, beside its settings."""

    spaces: Spaces
    device: torch.device
    generator: torch.Generator
    """For every draw in an update, so that a run can be repeated and resumed."""
    slots: int
    """How many episodes continue from one trajectory into the next. 0 for a log."""
    source: Literal["simulator", "fixed log", "growing log"] = "simulator"

    @property
    def task(self) -> Task | None:
        """The simulator, if there is one."""
        return self.spaces if isinstance(self.spaces, Task) else None


class Algorithm(Parent, ABC):
    """Made as `NAME(setup, settings)`. Its `state_dict` is its checkpoint."""

    needs: ClassVar[Needs] = Needs()
    policy: PolicyNetwork
    """What acts, and what is exported."""
    steps_remembered = 0
    """How many of the newest steps `remember` keeps. A follower that restarts reads so many from its log again."""

    def remember(self, data: Trajectory) -> None:
        """Sees each step once, before any update on it. It sees the whole of a fixed log before the first update."""

    @abstractmethod
    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        """Learns from the data, and gives scalars by their TensorBoard tags. One that is not finite ends the run.

        `progress` is the share of the run that is done. It is a tensor because a CUDA graph replays this method without
        its Python. For the same reason, change whatever outlives the call in place, and read no tensor's value.
        """

    def passes(self, updates_in_a_pass: float) -> float:
        """How often `update` goes through a fixed log, unless the user says. It need not be a whole number."""
        return min(math.ceil(_UPDATES_ON_A_LOG / updates_in_a_pass), _MOST_PASSES)

    def calibrate(self, data: Trajectory) -> None:
        """Sees the first data after `policy` has taken the weights of an earlier version."""

    def start_exploring(self) -> None:
        """Restores exploration after `policy` was cloned, when its deviations only measure its fit to the teacher."""

    def warm_up_critic(self, rollouts: Iterator[Trajectory]) -> None:
        """In place of `calibrate`, if the earlier version had no critic. It takes as many rollouts as it needs."""
        self.calibrate(next(rollouts))

    def forget_open_episodes(self) -> None:
        """The next trajectory begins new episodes in all slots."""
