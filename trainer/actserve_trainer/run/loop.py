"""One training run, whatever the algorithm: advance, evaluate, keep the best, and make a bundle of it."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.making import EnvSource
from actserve_evaluation.environments.pool import Stopped
from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Ending, History
from actserve_policy.description import Score
from actserve_policy.errors import InvalidInput
from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.envs.task import Task
from actserve_trainer.run.bundling import bundle_of
from actserve_trainer.run.checkpoints import Checkpoint, Job
from actserve_trainer.run.curve import CurveRecorder
from actserve_trainer.run.devices import Device
from actserve_trainer.run.evaluations import Evaluations
from actserve_trainer.run.greedy_play import GreedyPlay, lack_of_progress
from actserve_trainer.run.learner import Candidate, Diverged, Findings, Report
from actserve_trainer.run.provenance import provenance_of
from actserve_trainer.run.scalars import ScalarLog
from actserve_trainer.run.scoring import probes_of
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import StopRequest
from actserve_trainer.settings.run import RunSettings

logger = logging.getLogger(__name__)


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
    """None only if a stop left no time to play the episodes."""
    history: History
    findings: Findings
    ending: Ending
    device: Device
    steps: int
    evaluation_steps: int
    """The simulator's steps beside training: for evaluations, the score and the untrained policy's."""
    warning: str | None
    """Set if it plays no better than before training, with the likely cause."""


class Run:
    """Making one checks the environment and the settings. Nothing is written before `train` is given a folder."""

    def __init__(self, algorithm: str, env: EnvSource, settings: RunSettings, chosen: Iterable[str] = ()) -> None:
        """`chosen` names the settings that the user gave, which a resumed run must be given again."""
        self.task = Task.inspect(settings.env_maker(env), settings.masks, settings.concurrency)
        self._provenance = provenance_of(self.task.env)
        self._settings = settings
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.task.pool)
            self._learner = algorithm_named(algorithm).learner(self.task, settings)
            stack.callback(self._learner.close)
            self._description = self.task.describe(algorithm, self._learner.output, self._learner.epsilon)
            self._description = self._description.model_copy(update={"state": self._learner.state_tensors})
            player = self.task.player()
            player.start_workers(max(settings.eval_episodes, settings.score_episodes))
            self.close = stack.pop_all().close
        self._job = Job(
            algorithm=algorithm,
            env=self.task.spec.id,
            settings=settings.model_dump(mode="json") | {"device": self._learner.device.kind},
            chosen=sorted(chosen),
            source_sha256=self._provenance.source_sha256,
        )
        self._play = GreedyPlay(player, self._description, self._learner, settings, self._job.chosen)
        self._earlier_steps = 0
        """Those that the starting version had learnt from."""
        self._curve = CurveRecorder()
        self._evaluations = Evaluations(settings)
        self._current: Candidate | None = None
        """The latest evaluation, until the learner moves on."""
        self._evaluation_due = False
        self._training_return: float | None = None
        self._seconds = 0.0
        """How long the run has trained and evaluated, up to `_timed_at`."""
        self._timed_at = time.monotonic()

    def start_from(self, start: Start) -> None:
        start.check_spaces(self.task.observation_space, self.task.action_space)
        with start.blamed():
            self._learner.start_from(start.bundle)
        self._earlier_steps = start.bundle.manifest.settings.get("steps_used", 0)
        logger.info("going on from %s", start)
        self._evaluation_due = True  # so that it is kept if training finds nothing better

    def restore(self, checkpoint: Checkpoint) -> None:
        parts = checkpoint.parts
        if checkpoint.job.format < 3:
            parts = parts | {name: self._learner.migrated(parts[name]) for name in ("learner", "best") if name in parts}
        if checkpoint.job.source_sha256 not in (None, self._job.source_sha256):
            logger.warning("the environment's code has changed since the checkpoint, and training goes on with the new")
        self._learner.restore(parts["learner"])
        self._curve.restore(parts["curve"])
        self._evaluations.restore(parts)
        self._evaluation_due = bool(parts["run"].get("evaluation_due", False))
        self._seconds = float(parts["run"].get("seconds", 0))
        self._earlier_steps = int(parts["run"].get("earlier_steps", 0))
        self._play.steps = int(parts["run"].get("evaluation_steps", 0))
        self._keep_time()
        logger.info("resuming after %s steps", f"{self._learner.steps:,}")

    def train(
        self,
        folder: Path | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        stop: StopRequest | None = None,
    ) -> Trained:
        """Trains until the budget, the target or `stop`. Checkpoints and TensorBoard logs go to the folder, if any."""
        learner = self._learner
        stop = stop or StopRequest()
        logger.info("training on %s (%s), with %s, %s", *learner.device, learner.engine, self._plan())
        self.task.pool.should_stop = stop.is_set
        self._timed_at = time.monotonic()
        try:
            ending = self._learn(folder, on_progress, stop)
        except Stopped:
            ending = "interrupted"
        except EnvFailed as error:
            if not folder:
                raise
            if not stop.is_set():  # a service manager signals the workers too
                self._checkpoint().save(folder)
                raise EnvFailed(f"{error}. The checkpoint stays, and `resume=True` goes on from it") from error
            ending = "interrupted"
        if folder:  # scoring or publishing may yet fail
            self._checkpoint().save(folder)
        self.task.pool.should_stop = stop.is_overdue
        return self._finish(ending, stop)

    def _plan(self) -> str:
        """How many of the simulator's steps the run will take."""
        settings = self._settings
        budget = getattr(settings, settings.BUDGET)
        if settings.max_seconds:
            length = f"up to {settings.max_seconds:g} s"
        else:
            length = f"{budget:,} {settings.BUDGET}" if budget else f"its default number of {settings.BUDGET}"
        if {"evaluations", "eval_episodes", "score_episodes", "target_return"} & set(self._job.chosen):
            most = settings.evaluations * settings.eval_episodes + 4 * settings.score_episodes
            return f"for {length}; evaluations and the score play at most {most:,} more episodes"
        return f"for {length}; evaluations and the score take at most about as many steps again"

    def _learn(self, folder: Path | None, on_progress: Callable[[Progress], None] | None, stop: StopRequest) -> Ending:
        learner = self._learner
        saved = time.monotonic()
        with contextlib.closing(ScalarLog(folder, learner.steps)) if folder else contextlib.nullcontext() as log:
            while (ending := self._ending(stop)) is None:
                evaluated = self._advance()
                reports = learner.take_reports()
                if evaluated:
                    reports.append(Report(learner.steps, {"return/evaluation": self._evaluations.returns[-1]}))
                if log:
                    log.add_all(reports)
                if on_progress:
                    best = self._evaluations.best_return
                    on_progress(Progress(learner.progress, learner.steps, self._training_return, best))
                if folder and time.monotonic() - saved >= self._settings.checkpoint_seconds:
                    self._checkpoint().save(folder)
                    saved = time.monotonic()
        return ending

    def _ending(self, stop: StopRequest) -> Ending | None:
        if self._evaluations.reached_target:
            return "target"
        if self._learner.progress >= 1 and self._evaluations.steps[-1:] == [self._learner.steps]:
            return "budget"
        return "interrupted" if stop.is_set() else None

    def _advance(self) -> bool:
        """Trains until a pause, and evaluates if that is due. An evaluation that a stop cut short stays due."""
        self._evaluation_due = self._evaluation_due or self._train_until_pause()
        if not self._evaluation_due:
            return False
        self._current = self._learner.evaluate(self._play.evaluation())
        self._evaluation_due = False
        self._evaluations.add(self._learner.steps, self._current)
        return True

    def _train_until_pause(self) -> bool:
        """Whether it reached an evaluation. The last is never left out."""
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
        return learner.progress >= due and (learner.progress >= 1 or self._play.can_evaluate)

    def _keep_time(self) -> None:
        now = time.monotonic()
        self._seconds += now - self._timed_at
        self._timed_at = now
        if self._settings.max_seconds:
            self._learner.catch_up(min(1.0, self._seconds / self._settings.max_seconds))

    def _finish(self, ending: Ending, stop: StopRequest) -> Trained:
        learner = self._learner
        settings = self._settings
        history = History(training=self._curve.curve(), evaluation=self._evaluations.curve())
        kept = None
        scored = None
        warning = None
        try:
            last = self._current or learner.evaluate(self._play.evaluation())
            kept = self._evaluations.choose(last, self._play.final())
            scored = self._play.score(kept)
            if not stop.is_set():
                untrained_returns = self._play.untrained_returns(scored.returns)
                warning = lack_of_progress(scored.returns, untrained_returns, history.training.returns)
        except (Stopped, EnvFailed):
            if not stop.is_set():
                raise
        if kept is None:
            kept = (self._evaluations.preferred or learner.evaluate(lambda _: -math.inf)).parameters
        if scored:
            probes = scored.probes
        else:
            ending = "interrupted"
            example = self.task.env.example
            probes = probes_of(self._description, learner.outputs(kept), [(example.observation, example.mask)])
        score = scored.score if scored else None
        bundle = bundle_of(
            learner,
            kept,
            self._description.model_copy(update={"score": score}),
            probes,
            settings=settings.model_dump(mode="json") | {"steps_used": self._earlier_steps + learner.steps},
            history=history,
            ending=ending,
            provenance=self._provenance,
        )
        return Trained(
            bundle=bundle,
            score=score,
            history=history,
            findings=learner.findings(kept),
            ending=ending,
            device=learner.device,
            steps=learner.steps,
            evaluation_steps=self._play.steps,
            warning=warning,
        )

    def _checkpoint(self) -> Checkpoint:
        run, best = self._evaluations.state()
        run |= {"seconds": np.array(self._seconds), "evaluation_due": np.array(self._evaluation_due)}
        run |= {"earlier_steps": np.array(self._earlier_steps), "evaluation_steps": np.array(self._play.steps)}
        return Checkpoint(
            self._job, {"learner": self._learner.state(), "curve": self._curve.state(), "run": run, "best": best}
        )


def fit(algorithm: str, env: EnvSource, settings: RunSettings) -> Trained:
    """A whole run in memory: no folder, no store."""
    if settings.start_from:
        raise InvalidInput("start_from is for `train`: a sweep's trials begin from nothing")
    with contextlib.closing(Run(algorithm, env, settings, settings.model_fields_set)) as run:
        return run.train()
