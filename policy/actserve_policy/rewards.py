"""What a caller reports of a decision's outcome."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.episode_ids import checked_id
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.inputs import Inputs
from actserve_policy.numbers import counter, numbers
from actserve_policy.spaces import Array

MAX_PER_CALL = 1000


class Reward(NamedTuple):
    episode_id: str
    step: int
    value: float
    terminated: bool
    truncated: bool
    observation: list[Array] | None
    """Where a truncated episode ended, as a batch of one."""
    version: int
    """The one that decided, or 0 if that is not known."""
    reward_id: str | None = None
    """Tells two equal rewards of one step from a retry."""

    @classmethod
    def checked(
        cls,
        inputs: Inputs,
        *,
        episode_id: Any,
        step: Any,
        value: Any,
        terminated: Any,
        truncated: Any,
        observation: Any,
        reward_id: Any,
        version: Any,
    ) -> "Reward":
        if step is None:
            raise InvalidInput("step is missing, but it takes that and episode_id to name the decision")
        terminated = _flag(terminated, "terminated")
        truncated = _flag(truncated, "truncated")
        return cls(
            episode_id=checked_id(episode_id),
            step=counter(step, "step"),
            value=_finite(value),
            terminated=terminated,
            truncated=truncated,
            observation=inputs.observation(observation) if truncated and observation is not None else None,
            version=0 if version is None else _version(version),
            reward_id=None if reward_id is None else checked_id(reward_id, "reward_id"),
        )


class RewardColumns(NamedTuple):
    """The rewards of one call, field by field, which is how a server counts and stores them."""

    episode_ids: Sequence[str]
    steps: Sequence[int]
    values: Sequence[float]
    terminated: Sequence[bool]
    truncated: Sequence[bool]
    observations: Sequence[list[Array] | None]
    versions: Sequence[int]
    reward_ids: Sequence[str | None]

    @classmethod
    def of(cls, rewards: Sequence[Reward]) -> "RewardColumns":
        """There must be at least one."""
        return cls._make(zip(*rewards, strict=True))


def _finite(value: Any) -> float:
    number = value
    if not isinstance(value, float) and (array := numbers(value, "reward")).size == 1:
        number = float(array.item())
    if isinstance(number, float) and math.isfinite(number):
        return number
    raise InvalidInput(f"reward is {brief(value)}, but one finite number is needed")


def _version(value: Any) -> int:
    if isinstance(value, int | np.integer) and 0 <= value < 2**32:
        return int(value)
    raise InvalidInput(f"version is {brief(value)}, but the version of the decision is needed")


def _flag(value: Any, field: str) -> bool:
    if type(value) is bool or (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        return bool(value)
    raise InvalidInput(f"{field} is {brief(value)}, but true or false is needed")
