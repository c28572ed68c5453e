"""What a run needs from an algorithm for networks."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Spaces
from actserve_trainer.networks.policy import PolicyNetwork


class Setup(NamedTuple):
    """What an algorithm is made from, beside its settings."""

    spaces: Spaces
    device: torch.device
    generator: torch.Generator
    """For every draw in an update, so that a run can be repeated and resumed."""
    slots: int
    """How many slots go on from one trajectory to the next. 0 for a log."""


class Algorithm(nn.Module, ABC):
    """Made as `NAME(setup, settings)`. Its `state_dict` is its checkpoint."""

    policy: PolicyNetwork
    """What acts, and what is exported."""

    @abstractmethod
    def update(self, data: Trajectory, progress: Tensor) -> dict[str, Tensor]:
        """Learns from the data, and gives scalars by their TensorBoard tags. One that is not finite ends the run.

        `progress` is the share of the run that is done. It is a tensor because a CUDA graph replays this method without
        its Python. For the same reason, change whatever outlives the call in place, and read no tensor's value.
        """

    def calibrate(self, data: Trajectory) -> None:
        """Sees the first data after `policy` has taken the weights of an earlier version."""

    def forget_open_episodes(self) -> None:
        """The next trajectory begins new episodes in all slots."""
