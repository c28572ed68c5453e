"""A network that learns from logged episodes: those of a fixed log, or of one that grows."""

import logging
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor

from actserve_evaluation.episodes import actor_of
from actserve_policy.bundle import Bundle
from actserve_policy.errors import InvalidInput
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.algorithms.cloning import Cloning
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import FOR_LOGS, NO_EPISODES, EndedEpisodes, Report
from actserve_trainer.run.network_learner import AlgorithmClass, NetworkLearner, check_finite
from actserve_trainer.run.sizing import check_network_size
from actserve_trainer.settings.cloning import settings_to_clone
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.logs import FixedLog, GrowingLog, batch_steps, in_order
from actserve_trainer.sources.teacher import labelled
from actserve_trainer.traffic.steps import Steps

PAUSE_SECONDS = 0.5
_WARM_UP_BATCHES = 10

logger = logging.getLogger(__name__)


class LogLearner(NetworkLearner):
    device = FOR_LOGS
    _log: FixedLog

    def __init__(self, make: AlgorithmClass, spaces: Spaces, settings: NetworkSettings, follows: bool) -> None:
        check_network_size(spaces, settings, batch_steps(settings))

        def make_for_a_log(setup: Setup, own: NetworkSettings) -> Algorithm:
            return make(setup._replace(source="growing log" if follows else "fixed log"), own)

        super().__init__(make_for_a_log, spaces, settings, torch.device("cpu"), slots=0)
        self.needs = self.algorithm.needs
        self.steps_remembered = self.algorithm.steps_remembered
        self.steps = 0
        self._least_progress = 0.0
        self._arrivals = GrowingLog(settings)
        self._follows = follows
        self._teacher: Bundle | None = None
        """A starting version that is to be cloned."""
        self._needs_settling = False

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            is_taken = self._take_weights(bundle)
        if not is_taken:
            self._check_can_clone()
            if self._follows:
                raise InvalidInput(
                    "its weights do not fit this network, and a follower has no steps yet to clone it on. Train once"
                    " from it without `follow=True`, in a simulator or on its log, and follow from the result"
                )
            self._teacher = bundle
        self._needs_settling = True

    def take_log(self, steps: Steps, passes: float | None) -> None:
        self._begin_with(steps)
        passes = passes or self.algorithm.passes(len(steps) / batch_steps(self._settings))
        self._log = FixedLog(steps, self._settings, passes)

    @property
    def progress(self) -> float:
        return max(self._log.progress, self._least_progress)

    def catch_up(self, progress: float) -> None:
        self._least_progress = progress

    def advance(self, until: float) -> EndedEpisodes:
        pause = time.monotonic() + PAUSE_SECONDS
        with self._torch():
            while self.progress < min(until, 1) and time.monotonic() < pause:
                progress = self.progress
                self._update(self._log.next(self.policy), progress)
        return NO_EPISODES

    def recall(self, steps: Steps) -> None:
        with self._torch():
            for data in in_order(steps, self._settings, self.policy):
                self.algorithm.remember(data)

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        steps_before = self.steps
        self._arrivals.add(steps)
        with self._torch():
            while data := self._arrivals.next(self.policy):
                self.algorithm.remember(data)
                self._update(data, progress or 0)
        del self._reports[:-1]  # a follower may go long without asking, and shows only the latest
        return self.steps > steps_before

    def _begin_with(self, steps: Steps) -> None:
        """Prepares for the first update on a fixed log: cloning, statistics, and the critic's warm-up."""
        if self._teacher:
            self._clone(self._teacher, steps)
        self.recall(steps)
        if self._needs_settling and not self._has_critic:
            log = FixedLog(steps, self._settings, passes=1)
            with self._torch():
                self._settle(log.next(self.policy) for _ in range(_WARM_UP_BATCHES))
            self._needs_settling = False

    def _clone(self, bundle: Bundle, steps: Steps) -> None:
        """Clones the starting version on the logged observations."""
        logger.info("its weights do not fit this network, so it is cloned first, on the logged observations")
        teacher = actor_of(bundle.open("teacher", 1))
        settings = settings_to_clone(self._settings, len(steps))
        pupil = LogLearner(partial(Cloning, policy=self.policy), self._spaces, settings, follows=False)
        pupil.take_log(labelled(steps, teacher, self._spaces.observation_space, np.arange(len(steps.ends))), None)
        while pupil.progress < 1:
            pupil.advance(1)
        self._start_as_clone()

    def _update(self, data: Trajectory, progress: float) -> None:
        if self._needs_settling:
            self._settle(iter([data]))
            self._needs_settling = False
        self._report(self.algorithm.update(data, self._progress.fill_(progress)), data.rewards.numel())

    def _report(self, figures: dict[str, Tensor], steps: int) -> None:
        scalars = {name: figure.item() for name, figure in figures.items()}
        self.steps += steps
        check_finite(scalars, self.steps)
        self._reports.append(Report(self.steps, scalars))
