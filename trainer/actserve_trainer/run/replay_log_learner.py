"""A network that learns from logged episodes by way of a replay buffer."""

import time

from actserve_policy.bundle import Bundle
from actserve_trainer.algorithms.off_policy import OffPolicy
from actserve_trainer.run.learner import NO_EPISODES, EndedEpisodes
from actserve_trainer.run.log_learner import PAUSE_SECONDS, LogLearner
from actserve_trainer.sources.logs import batch_steps
from actserve_trainer.traffic.steps import Steps

_MOST_REPLAYED = 256
"""The most steps of one arrival that earn gradient steps. With no cap, heavy traffic would outrun the learner."""


class ReplayLogLearner(LogLearner):
    """It replays a few steps at a time, however long the episodes are."""

    algorithm: OffPolicy
    _total_steps: int

    def start_from(self, bundle: Bundle) -> None:
        super().start_from(bundle)
        self.algorithm.is_inherited = True  # also when a follower restarts from its own version

    def take_log(self, steps: Steps, passes: float | None) -> None:
        self._begin_with(steps)
        self._total_steps = self.algorithm.steps_of_a_fixed_log(len(steps), passes)

    @property
    def progress(self) -> float:
        return min(1.0, max(self.steps / self._total_steps, self._least_progress))

    def advance(self, until: float) -> EndedEpisodes:
        pause = time.monotonic() + PAUSE_SECONDS
        while self.progress < min(until, 1) and time.monotonic() < pause:
            self._replay(batch_steps(self._settings), self.progress)
        return NO_EPISODES

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self.recall(steps)
        was_warm = self.algorithm.is_warm
        self._replay(min(len(steps), _MOST_REPLAYED), progress or 0)
        del self._reports[:-1]
        return was_warm

    def _replay(self, steps: int, progress: float) -> None:
        with self._torch():
            self._report(self.algorithm.learn(steps, self._progress.fill_(progress)), steps)
