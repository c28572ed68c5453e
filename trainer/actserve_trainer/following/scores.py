"""Each version's logged return, and how long a version stays live to earn one."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from actserve_policy.spaces import Array
from actserve_trainer.traffic.steps import Steps

LEAST_EPISODES = 30
_SHARE_OF_STEPS = 1 / 3
"""The largest share of the steps that is spent on holding versions live to score them."""


class VersionScore(NamedTuple):
    """Credits an episode to its first version. Counting only single-version episodes would favour short ones."""

    total: float = 0
    episodes: int = 0
    alone: int = 0
    """The episodes that this version played from start to end."""

    @property
    def mean(self) -> float:
        return self.total / self.episodes


class Scores:
    def __init__(self, versions: dict[int, VersionScore], steps: int = 0) -> None:
        self.versions = dict(versions)
        """Of the versions that have not been pruned."""
        self._steps = steps
        self._credit = 0.0
        self._held_for = 0.0
        self._episode_length = 0.0

    def include(self, version: int) -> None:
        self.versions.setdefault(version, VersionScore())

    def add(self, steps: Steps, counted: Array) -> None:
        """`counted` says which of the episodes have a return that compares with others."""
        first = steps.versions[steps.starts]
        returns = steps.returns
        alone = first == steps.versions[steps.ends]
        for version in self.versions.keys() & set(first[counted].tolist()):
            own = counted & (first == version)
            score = self.versions[version]
            self.versions[version] = VersionScore(
                total=score.total + float(returns[own].sum()),
                episodes=score.episodes + int(own.sum()),
                alone=score.alone + int(alone[own].sum()),
            )
        # A moving average over about the last five episodes.
        self._episode_length += (float(steps.lengths.mean()) - self._episode_length) * (
            min(len(first) / 5, 1) if self._episode_length else 1
        )
        self._credit += _SHARE_OF_STEPS * len(steps)
        self._steps += len(steps)
        self._held_for -= len(steps)

    def begin(self, version: int, steps_left: float = math.inf) -> None:
        """Decides whether to hold a new version live until it has a score.

        With long episodes, versions would otherwise be replaced before any is scored. One is also held near the end of
        the budget, since `keep="best"` can only choose a scored version.
        """
        self.versions[version] = VersionScore()
        cost = LEAST_EPISODES * self._episode_length
        # Do not start a hold that would leave no time for that last one.
        if affordable := cost <= self._credit and steps_left >= 4 * cost:
            self._credit = min(self._credit - cost, 2 * cost)
        last_chance = cost <= steps_left <= min(2 * cost, self._steps)
        self._held_for = 4 * cost if affordable or last_chance else 0

    def is_held(self, version: int) -> bool:
        return self._held_for > 0 and not self.is_scored(version)

    def is_scored(self, version: int) -> bool:
        return self.versions.get(version, VersionScore()).alone >= LEAST_EPISODES

    @property
    def best(self) -> int | None:
        """A tie goes to more training."""
        return max(filter(self.is_scored, self.versions), key=lambda v: (self.versions[v].mean, v), default=None)

    def forget(self, versions: Iterable[int]) -> None:
        for version in versions:
            self.versions.pop(version, None)
