"""PPO on logged episodes."""

import math
from collections.abc import Generator

import numpy as np
import torch

from actserve_policy.bundle import Bundle
from actserve_policy.spaces import Array
from actserve_trainer.algorithms.ppo import PPO
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.network_learner import NetworkLearner, check_finite
from actserve_trainer.run.sizing import check_network_size
from actserve_trainer.sources.logged import LoggedEpisodes
from actserve_trainer.traffic.settings import PPOTrafficSettings
from actserve_trainer.traffic.steps import Steps

_UPDATES = 40
_MOST_PASSES = 8


class PPOTrafficLearner(NetworkLearner):
    steps_remembered = 0

    def __init__(self, spaces: Spaces, settings: PPOTrafficSettings) -> None:
        self._batch_steps = settings.envs * settings.rollout_steps
        self._passes = settings.passes
        check_network_size(spaces, settings, self._batch_steps)
        super().__init__(PPO, spaces, settings, torch.device("cpu"), slots=0)
        self._needs_calibrating = False
        self._waiting: list[Steps] = []
        self._steps = 0
        self._scalars: dict[str, float] = {}

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            self._take_weights(bundle)
        self._needs_calibrating = True

    def diagnostics(self) -> dict[str, float]:
        return self._scalars

    def fit(self, steps: Steps) -> Generator[float, None, None]:
        rng = np.random.default_rng(self._settings.seed)
        passes = self._passes or min(math.ceil(_UPDATES * self._batch_steps / len(steps)), _MOST_PASSES)
        done = 0
        for _ in range(passes):
            for episodes in self._batches(steps, rng.permutation(len(steps.ends))):
                self._update(batch := steps.episodes(episodes), done / (passes * len(steps)))
                done += len(batch)
                yield done / (passes * len(steps))

    def recall(self, steps: Steps) -> None:
        """Each step is learnt from once."""

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self._waiting.append(steps)
        if sum(map(len, self._waiting)) < self._batch_steps:
            return False
        steps, self._waiting = Steps.joined(self._waiting), []
        for episodes in self._batches(steps, np.arange(len(steps.ends))):
            self._update(steps.episodes(episodes), progress or 0)
        return True

    def _batches(self, steps: Steps, episodes: Array) -> list[Array]:
        """Whole episodes, in batches of about equal size that are seldom smaller than a rollout."""
        lengths = steps.lengths[episodes]
        numbers = (lengths.cumsum() - lengths) * max(1, len(steps) // self._batch_steps) // len(steps)
        return np.split(episodes, np.flatnonzero(np.diff(numbers)) + 1)

    def _update(self, steps: Steps, progress: float) -> None:
        with self._torch():
            data = LoggedEpisodes([steps], self._settings.rollout_steps).next(self.policy)
            assert data is not None
            if self._needs_calibrating:
                self.algorithm.calibrate(data)
                self._needs_calibrating = False
            scalars = self.algorithm.update(data, self._progress.fill_(progress))
        self._steps += len(steps)
        self._scalars = {name: scalar.item() for name, scalar in scalars.items()}
        check_finite(self._scalars, self._steps)
