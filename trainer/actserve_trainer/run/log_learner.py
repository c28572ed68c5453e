"""A network that learns from logged episodes: those of a fixed log, or of one that grows."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from actserve_policy.bundle import Bundle
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import FOR_LOGS, NO_EPISODES, Arrays, Candidate, EndedEpisodes, Findings, Report
from actserve_trainer.run.network_learner import AlgorithmClass, NetworkLearner, check_finite
from actserve_trainer.run.sizing import check_network_size
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.logs import FixedLog, GrowingLog, batch_steps, in_order
from actserve_trainer.traffic.steps import Steps

PAUSE_SECONDS = 0.5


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
        self._needs_calibrating = False
        self._reports: list[Report] = []

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            self._take_weights(bundle)
        self._needs_calibrating = True

    def take_log(self, steps: Steps, passes: float | None) -> None:
        self.recall(steps)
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

    def take_reports(self) -> list[Report]:
        reports = self._reports
        self._reports = []
        return reports

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        parameters = self.parameters()
        return Candidate(parameters, play(parameters))

    def findings(self, parameters: Arrays) -> Findings:
        return Findings()

    def _update(self, data: Trajectory, progress: float) -> None:
        if self._needs_calibrating:
            self.algorithm.calibrate(data)
            self._needs_calibrating = False
        self._report(self.algorithm.update(data, self._progress.fill_(progress)), data.rewards.numel())

    def _report(self, figures: dict[str, Tensor], steps: int) -> None:
        scalars = {name: figure.item() for name, figure in figures.items()}
        self.steps += steps
        check_finite(scalars, self.steps)
        self._reports.append(Report(self.steps, scalars))
