"""A network that learns from logged episodes: those of a fixed log, or of one that grows."""

from collections.abc import Generator

import torch

from actserve_policy.bundle import Bundle
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.network_learner import AlgorithmClass, NetworkLearner, check_finite
from actserve_trainer.run.sizing import check_network_size
from actserve_trainer.sources.logs import FixedLog, GrowingLog
from actserve_trainer.sources.source import Source
from actserve_trainer.traffic.settings import PPOTrafficSettings
from actserve_trainer.traffic.steps import Steps


class LogLearner(NetworkLearner):
    steps_remembered = 0

    def __init__(self, make: AlgorithmClass, spaces: Spaces, settings: PPOTrafficSettings) -> None:
        check_network_size(spaces, settings, settings.envs * settings.rollout_steps)
        super().__init__(make, spaces, settings, torch.device("cpu"), slots=0)
        self._passes = settings.passes
        self._arrivals = GrowingLog(settings)
        self._needs_calibrating = False
        self._steps = 0
        self._scalars: dict[str, float] = {}

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            self._take_weights(bundle)
        self._needs_calibrating = True

    def fit(self, steps: Steps) -> Generator[float, None, None]:
        log = FixedLog(steps, self._settings, self._passes)
        while self._update_from(log, log.progress):
            yield log.progress

    def recall(self, steps: Steps) -> None:
        """Each step is learnt from once."""

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self._arrivals.add(steps)
        updates = 0
        while self._update_from(self._arrivals, progress or 0):
            updates += 1
        return updates > 0

    def diagnostics(self) -> dict[str, float]:
        return self._scalars

    def _update_from(self, source: Source, progress: float) -> bool:
        """False if the source has nothing."""
        with self._torch():
            data = source.next(self.policy)
            if data is None:
                return False
            if self._needs_calibrating:
                self.algorithm.calibrate(data)
                self._needs_calibrating = False
            scalars = self.algorithm.update(data, self._progress.fill_(progress))
        self._steps += data.rewards.numel()
        self._scalars = {name: scalar.item() for name, scalar in scalars.items()}
        check_finite(self._scalars, self._steps)
        return True
