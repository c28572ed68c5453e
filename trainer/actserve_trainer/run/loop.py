"""One run, whatever its algorithm and its source: advance, evaluate, keep the best, and make a bundle of it."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.pool import Stopped
from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Ending, History, Provenance, TrainedRows
from actserve_policy.description import Score
from actserve_trainer.run.bundling import bundle_of
from actserve_trainer.run.curve import CurveRecorder
from actserve_trainer.run.devices import Device
from actserve_trainer.run.evaluations import Evaluations
from actserve_trainer.run.judge import UNKNOWN, Judge
from actserve_trainer.run.learner import Candidate, Diverged, Findings, Learner, Report
from actserve_trainer.run.scalars import ScalarLog
from actserve_trainer.run.stopping import StopRequest
from actserve_trainer.settings.run import RunSettings


class Progress(NamedTuple):
    share: float
    steps: int
    training_return: float | None
    """The mean of the latest training episodes."""
    best_return: float | None
    """The best evaluation so far."""


@dataclass(frozen=True)
class Trained:
    bundle: Bundle
    score: Score | None
    """None if a stop left no time to play the episodes, or a log cannot tell it."""
    history: History
    findings: Findings
    ending: Ending
    device: Device
    steps: int
    evaluation_steps: int
    """The simulator's steps beside training: for evaluations, the score and the untrained policy's."""
    warning: str | None
    """Set if it plays no better than before training, with the likely cause."""
    teacher_return: float | None = field(default=None, kw_only=True)
    """A teacher's mean return, in the episodes of the score."""


class Run:
    def __init__(self, learner: Learner, judge: Judge, settings: RunSettings) -> None:
        self._learner = learner
        self._judge = judge
        self._settings = settings
        self._curve = CurveRecorder()
        self._evaluations = Evaluations(settings)
        self._current: Candidate | None = None
        """The latest evaluation, until the learner moves on."""
        self._evaluation_due = False
        self._training_return: float | None = None
        self._seconds = 0.0
        """How long the run has trained and evaluated, up to `_timed_at`."""
        self._timed_at = time.monotonic()

    def learn(
        self,
        folder: Path | None,
        on_progress: Callable[[Progress], None] | None,
        stop: StopRequest,
        save_checkpoint: Callable[[Path], None] | None = None,
    ) -> Ending:
        """Until the budget, the target or `stop`. TensorBoard logs and checkpoints go to the folder, if any."""
        learner = self._learner
        self._timed_at = time.monotonic()
        saved = time.monotonic()
        with contextlib.closing(ScalarLog(folder, learner.steps)) if folder else contextlib.nullcontext() as log:
            while (ending := self._ending(stop)) is None:
                evaluated = self._advance()
                reports = learner.take_reports()
                if evaluated and self._evaluations.returns[-1] != UNKNOWN:
                    reports.append(Report(learner.steps, {"return/evaluation": self._evaluations.returns[-1]}))
                if log:
                    log.add_all(reports)
                if on_progress:
                    best = self._evaluations.best_return
                    on_progress(Progress(learner.progress, learner.steps, self._training_return, best))
                if folder and save_checkpoint and time.monotonic() - saved >= self._settings.checkpoint_seconds:
                    save_checkpoint(folder)
                    saved = time.monotonic()
        return ending

    def finish(
        self,
        ending: Ending,
        stop: StopRequest,
        recorded: Mapping[str, Any],
        provenance: Provenance | None = None,
        trained_on: Sequence[TrainedRows] = (),
    ) -> Trained:
        """Chooses a policy, scores it and makes its bundle. `recorded` are the settings that the bundle keeps."""
        learner = self._learner
        judge = self._judge
        history = History(training=self._curve.curve(), evaluation=self._evaluations.curve())
        kept = None
        try:
            last = self._current or learner.evaluate(judge.evaluation())
            kept = self._evaluations.choose(last, judge.final())
            judged = judge.scored(kept, history, stop.is_set)
        except (Stopped, EnvFailed):
            if not stop.is_set():
                raise
            ending = "interrupted"
            kept = kept or (self._evaluations.preferred or learner.evaluate(lambda _: UNKNOWN)).parameters
            judged = judge.unscored(kept)
        bundle = bundle_of(
            learner,
            kept,
            judged.description,
            judged.probes,
            settings=recorded,
            history=history,
            ending=ending,
            provenance=provenance,
            trained_on=trained_on,
        )
        return Trained(
            bundle=bundle,
            score=judged.description.score,
            history=history,
            findings=learner.findings(kept),
            ending=ending,
            device=learner.device,
            steps=learner.steps,
            evaluation_steps=judge.steps,
            warning=judged.warning,
        )

    def _ending(self, stop: StopRequest) -> Ending | None:
        if self._evaluations.reached_target:
            return "target"
        is_evaluated = self._evaluations.steps[-1:] == [self._learner.steps]
        if self._learner.progress >= 1 and is_evaluated:
            return "budget"
        return "interrupted" if stop.is_set() else None

    def _advance(self) -> bool:
        """Trains until a pause, and evaluates if that is due. An evaluation that a stop cut short stays due."""
        self._evaluation_due = self._evaluation_due or self._train_until_pause()
        if not self._evaluation_due:
            return False
        self._current = self._learner.evaluate(self._judge.evaluation())
        self._evaluation_due = False
        self._evaluations.add(self._learner.steps, self._current)
        return True

    def _train_until_pause(self) -> bool:
        """Returns whether an evaluation is due. The run's last one always is."""
        learner = self._learner
        rounds = self._settings.evaluations
        passed = int(learner.progress * rounds)
        while passed / rounds <= learner.progress:  # the first multiple ahead, whatever the rounding
            passed += 1
        due = min(passed / rounds, 1.0)
        episodes = learner.advance(due)
        self._current = None
        if len(episodes.returns):
            if not np.isfinite(episodes.returns).all():
                raise Diverged(f"a return is not finite after {learner.steps:,} steps; nothing was published")
            self._curve.add(episodes)
            self._training_return = float(episodes.returns[-100:].mean())
        self._keep_time()
        trained = learner.steps - max(self._evaluations.steps[-1:], default=0)
        return learner.progress >= due and (learner.progress >= 1 or self._judge.can_evaluate(trained))

    def _keep_time(self) -> None:
        now = time.monotonic()
        self._seconds += now - self._timed_at
        self._timed_at = now
        if self._settings.max_seconds:
            self._learner.catch_up(min(1.0, self._seconds / self._settings.max_seconds))
