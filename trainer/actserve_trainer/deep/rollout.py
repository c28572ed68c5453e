"""What the learner sees of its environments, and what it keeps of the steps that it took in them."""

from typing import NamedTuple, Protocol

from torch import Tensor

from actserve_trainer.deep.observations import Observations
from actserve_trainer.run.learner import Arrays


class Outcomes(NamedTuple):
    """Of T steps in N environments. Each step is a real transition: an episode that ends is reset at once."""

    rewards: Tensor
    """[T, N]"""
    terminated: Tensor
    ended: Tensor
    """Terminated, or cut off by a time limit."""
    cut_steps: Tensor
    """[K] distinct places in the flattened [T, N], among which is every step that was cut off."""
    cut_observations: Observations
    """What those steps led to, before any reset."""


class Rollout(NamedTuple):
    """Its steps lie flat, as [T × N, ...], one step of all environments after another."""

    rows: Tensor
    """The observations as they came, without any images."""
    inputs: list[Tensor]
    """The observations as the agent took them: normalised, and with their earlier frames."""
    masks: Tensor | None
    draws: Tensor
    memories: Tensor | None
    """[T, N, size]: the recurrent state that each step began with."""
    outcomes: Outcomes
    later_values: Tensor
    """[N + K]: the values of the observations that the next rollout starts from, and then of the cut ones."""
    log_probs: Tensor | None = None
    """Of each draw under the policy that made it, if that was not the agent as it is now."""


class EnvBatch(Protocol):
    """N environments that step side by side. A rollout is `begin`, then `step` until `is_full`, then `finish`."""

    engine: str
    size: int

    def begin(self) -> None: ...

    def is_full(self) -> bool: ...

    def observations(self) -> Observations: ...

    def masks(self) -> Tensor | None: ...

    def step(self, actions: Tensor) -> None: ...

    def ended(self) -> Tensor:
        """[N]: where the last step ended an episode."""

    def finish(self) -> Outcomes: ...

    def resume(self) -> bool:
        """Brings the environments back to where the last rollout left them. False if new episodes had to begin."""

    def state(self) -> Arrays: ...

    def restore(self, state: Arrays) -> None: ...
