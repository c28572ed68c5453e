"""Decision logs as sources. Each trajectory holds whole episodes, and about as many steps as a rollout would."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from actserve_policy.spaces import Array
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.logged_steps import trajectory_of
from actserve_trainer.traffic.steps import Steps


class FixedLog:
    """Goes through the episodes several times, each time in another order."""

    def __init__(self, steps: Steps, settings: NetworkSettings, passes: float) -> None:
        self._settings = settings
        self._batches = self._shuffled_batches(steps)
        self._total_steps = passes * len(steps)
        self._given_steps = 0

    @property
    def progress(self) -> float:
        """The share of its passes that are done."""
        return min(1.0, self._given_steps / self._total_steps)

    def next(self, policy: PolicyNetwork) -> Trajectory:
        batch = next(self._batches)
        self._given_steps += len(batch)
        return trajectory_of(batch, self._settings.rollout_steps, policy)

    def _shuffled_batches(self, steps: Steps) -> Iterator[Steps]:
        rng = np.random.default_rng(self._settings.seed)
        while True:
            yield from _batches(steps, rng.permutation(len(steps.ends)), self._settings)


class GrowingLog:
    """Gives each episode once, as soon as there are enough for an update."""

    def __init__(self, settings: NetworkSettings) -> None:
        self._settings = settings
        self._waiting: list[Steps] = []
        self._ready: deque[Steps] = deque()

    def add(self, steps: Steps) -> None:
        self._waiting.append(steps)
        if sum(map(len, self._waiting)) >= batch_steps(self._settings):
            joined = Steps.joined(self._waiting)
            self._waiting = []
            self._ready.extend(_batches(joined, np.arange(len(joined.ends)), self._settings))

    def next(self, policy: PolicyNetwork) -> Trajectory | None:
        return trajectory_of(self._ready.popleft(), self._settings.rollout_steps, policy) if self._ready else None


def in_order(steps: Steps, settings: NetworkSettings, policy: PolicyNetwork) -> Iterator[Trajectory]:
    """Each episode once, oldest first."""
    for batch in _batches(steps, np.arange(len(steps.ends)), settings):
        yield trajectory_of(batch, settings.rollout_steps, policy)


def batch_steps(settings: NetworkSettings) -> int:
    return settings.envs * settings.rollout_steps


def _batches(steps: Steps, episodes: Array, settings: NetworkSettings) -> Iterator[Steps]:
    """These episodes, in batches of about equal size that are seldom smaller than a rollout."""
    lengths = steps.lengths[episodes]
    count = max(1, len(steps) // batch_steps(settings))
    batch_of_episode = (lengths.cumsum() - lengths) * count // len(steps)
    for batch in np.split(episodes, np.flatnonzero(np.diff(batch_of_episode)) + 1):
        yield steps.episodes(batch)
