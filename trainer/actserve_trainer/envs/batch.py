"""What the trainer needs from a simulator. A kind of simulator is one adapter to this."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from actserve_trainer.data.trajectory import Leaves
from actserve_trainer.run.learner import Arrays


class Observed(NamedTuple):
    """The observations and masks of N slots. They must not change until the next `mark`."""

    observations: Leaves
    masks: Tensor | None


class TimeStep(NamedTuple):
    """What a step did in each of N slots."""

    rewards: Tensor
    terminated: Tensor
    truncated: Tensor
    final_observations: Leaves
    """The observations that the step led to, before any reset. They may be anything where it terminated."""
    final_masks: Tensor | None = None
    """Their masks, if it knows them. Only those of truncated slots are read."""
    valid: Tensor | None = None
    lost: Tensor | None = None
    """`valid` and `lost` are as in a `Trajectory`. Each is None either at every step of a batch, or at none."""


class EnvBatch(ABC):
    """N slots that step side by side. One whose episode ends begins another in the same step."""

    engine: str
    """What it steps, for a person to read."""
    size: int
    step_limit: int | None = None
    """Set it if only this length truncates an episode. Then collecting never has to wait for the device."""

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Begins an episode in each slot."""

    @abstractmethod
    def observe(self) -> Observed: ...

    @abstractmethod
    def step(self, actions: Leaves) -> TimeStep: ...

    def take_scalars(self) -> dict[str, float]:
        """What it has to add to TensorBoard since the last call."""
        return {}

    @abstractmethod
    def mark(self) -> None:
        """Called after each rollout. This is now the point that `state` saves and `rewind` returns to."""

    @abstractmethod
    def rewind(self) -> bool:
        """Returns to the mark, as after `restore` or an evaluation. False if new episodes had to begin instead."""

    @abstractmethod
    def state(self) -> Arrays: ...

    @abstractmethod
    def restore(self, state: Arrays) -> None: ...
