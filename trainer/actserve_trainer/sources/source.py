"""What an algorithm's experience comes from."""

from abc import ABC, abstractmethod
from typing import Protocol

from torch import Tensor

from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays


class Source(Protocol):
    def next(self, policy: PolicyNetwork) -> Trajectory | None:
        """The data for one update, or None if there is no more for now. `policy` acts, or lends its memory."""


class Rollouts(ABC):
    """A `Source` that plays a simulator, and whose place a checkpoint keeps."""

    engine: str
    """What it steps, for a person to read."""
    steps: int
    """How many the latest trajectory has, or at first about as many."""

    @abstractmethod
    def next(self, policy: PolicyNetwork) -> Trajectory: ...

    @abstractmethod
    def totals(self, data: Trajectory) -> dict[str, Tensor]:
        """Of the latest trajectory: how many `episodes` ended, and the sums of their `returns` and `lengths`."""

    def take_scalars(self) -> dict[str, float]:
        """What it has to add to TensorBoard since the last call."""
        return {}

    def rewind(self) -> bool:
        """Returns to the end of the latest trajectory, as after an evaluation. False if new episodes had to begin."""
        return True

    def tensors(self) -> dict[str, Tensor]:
        """The part of its state that is saved, and loaded in place."""
        return {}

    @abstractmethod
    def state(self) -> Arrays:
        """The rest."""

    @abstractmethod
    def restore(self, state: Arrays) -> None: ...
