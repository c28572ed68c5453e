"""A run in a simulator. It can be repeated from its seed, and so it keeps checkpoints."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from actserve_evaluation.environments.batched.examination import BatchFacts
from actserve_evaluation.environments.helpers import helpers_that_pay, with_helpers
from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.making import EnvSource
from actserve_evaluation.environments.pool import Stopped
from actserve_evaluation.episodes import Actor
from actserve_policy.bundle.manifest import TrainedRows
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Dict, Space
from actserve_policy.store import Store
from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.envs.seeds import scoring_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.run.checkpoints import Checkpoint, Job
from actserve_trainer.run.greedy_play import GreedyPlay
from actserve_trainer.run.learner import EnvLearner
from actserve_trainer.run.loop import Progress, Run, Trained
from actserve_trainer.run.provenance import provenance_of
from actserve_trainer.run.self_play_judge import SelfPlayJudge
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import StopRequest
from actserve_trainer.settings.cloning import CloningSettings
from actserve_trainer.settings.critic_only import as_served, policy_space
from actserve_trainer.settings.games import on_a_game
from actserve_trainer.settings.networks import BatchTraits, NetworkSettings
from actserve_trainer.settings.resolving import on_a_batch, on_an_ordinary_env
from actserve_trainer.settings.run import RunSettings

_LOGGED_ROWS = TypeAdapter(tuple[TrainedRows, ...])

logger = logging.getLogger(__name__)


class SimulatorRun(Run):
    """Making one checks the environment and the settings. Nothing is written before `train` is given a folder."""

    _learner: EnvLearner
    _judge: GreedyPlay

    def __init__(
        self,
        algorithm: str,
        env: EnvSource,
        settings: RunSettings,
        chosen: Iterable[str] = (),
        alone: bool = True,
        store: Store | None = None,
    ) -> None:
        """`chosen` names the settings that the user gave, which a resumed run must be given again.

        A run that is `alone` on the machine takes spare cores without being asked. The `store` has the versions
        that play a game's other agents.
        """
        self.task = Task.inspect(
            settings.env_maker(env, store.load if store else None), settings.masks, settings.concurrency
        )
        asked_envs = settings.model_dump(include={"envs"} & set(chosen))
        if self.task.env.batch:
            settings = on_a_batch(settings, _traits(self.task, self.task.env.batch))
        elif self.task.env.game:
            settings = on_a_game(settings, self.task.env)
            logger.info("in %s, %s", self.task.spec.id, self.task.env.game.roster.describe())
        else:
            settings = on_an_ordinary_env(settings)
            if isinstance(settings, NetworkSettings) and (alone or settings.helpers):
                self.task = _on_spare_cores(self.task, settings)
        self.policy_space = policy_space(self.task.observation_space, settings.privileged)
        """The observations that the served policy takes."""
        _warn_of_privileged_entries(self.policy_space)
        self._provenance = provenance_of(self.task.env)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.task.pool)
            learner = algorithm_named(algorithm).learner(self.task, settings)
            stack.callback(learner.close)
            description = self.task.describe(algorithm, learner.output, learner.epsilon)
            description = as_served(description, settings.privileged)
            description = description.model_copy(update={"state": learner.state_tensors})
            player = self.task.player()
            player.start_workers(max(settings.eval_episodes, settings.score_episodes))
            self.close = stack.pop_all().close
        self._job = Job(
            algorithm=algorithm,
            env=self.task.spec.id,
            settings=settings.model_dump(mode="json") | {"device": learner.device.kind} | asked_envs,
            chosen=sorted(chosen),
            source_sha256=self._provenance.source_sha256,
        )
        self._teacher: Actor | None = None
        self._trained_on: tuple[TrainedRows, ...] = ()
        self._earlier_steps = 0
        """Those that the starting version had learnt from."""
        judge = SelfPlayJudge if settings.seating.self_play else GreedyPlay
        super().__init__(learner, judge(player, description, learner, settings, self._job.chosen), settings)

    def find_teacher(self, store: Store | None) -> None:
        """Before training, if the algorithm has one. Without a store it can only be a rule."""
        if isinstance(self._settings, CloningSettings):
            from actserve_trainer.run.pupil import Pupil
            from actserve_trainer.sources.teacher import teacher_named

            assert isinstance(self._learner, Pupil)
            self._teacher = teacher_named(self._settings.teacher, self.task, store)
            self._learner.teacher = self._teacher

    def take_log(self, decisions: str | os.PathLike[str], name: str, store: Store, since: datetime | None) -> None:
        """Before `start_from`, for an algorithm with a replay buffer. From then on, the checkpoint holds the steps."""
        from actserve_trainer.run.replay_learner import ReplayLearner
        from actserve_trainer.traffic.beside import steps_for

        assert isinstance(self._learner, ReplayLearner)
        logged = steps_for(self.task, decisions, name, store, self._learner.algorithm.needs, since)
        kept = self._learner.take_log(logged.steps)
        self._trained_on = (logged.rows,)
        logger.info("half of each batch comes from %s logged steps of %s", f"{kept:,}", name)

    def start_from(self, start: Start, stop: StopRequest) -> None:
        """A stop raises `KeyboardInterrupt`, as there is nothing to keep yet."""
        start.check_spaces(self.policy_space, self.task.action_space)
        logger.info("going on from %s", start)
        self.task.pool.should_stop = stop.is_set
        try:
            with start.blamed():
                self._learner.start_from(start.bundle)
        except Stopped:
            raise KeyboardInterrupt from None
        self._trained_on = (*start.bundle.manifest.trained_on, *self._trained_on)
        self._earlier_steps = start.bundle.manifest.settings.get("steps_used", 0)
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
        self._judge.steps = int(parts["run"].get("evaluation_steps", 0))
        if "trained_on" in parts["run"]:
            self._trained_on = _LOGGED_ROWS.validate_json(parts["run"]["trained_on"].tobytes())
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
        try:
            ending = self.learn(folder, on_progress, stop, self._save)
        except Stopped:
            ending = "interrupted"
        except EnvFailed as error:
            if not folder:
                raise
            if not stop.is_set():  # a service manager signals the workers too
                self._save(folder)
                raise EnvFailed(f"{error}. The checkpoint stays, and `resume=True` goes on from it") from error
            ending = "interrupted"
        if folder:  # scoring or publishing may yet fail
            self._save(folder)
        self.task.pool.should_stop = stop.is_overdue
        recorded = self._settings.model_dump(mode="json") | {"steps_used": self._earlier_steps + learner.steps}
        trained = self.finish(ending, stop, recorded, self._provenance, self._trained_on)
        if self._teacher and trained.score and not stop.is_set():
            with contextlib.suppress(Stopped):
                returns = self.task.player().returns(self._teacher, scoring_seeds(trained.score.episodes))
                trained = replace(trained, teacher_return=float(returns.mean()))
        return trained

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

    def _save(self, folder: Path) -> None:
        run, best = self._evaluations.state()
        run |= {"seconds": np.array(self._seconds), "evaluation_due": np.array(self._evaluation_due)}
        run |= {"earlier_steps": np.array(self._earlier_steps), "evaluation_steps": np.array(self._judge.steps)}
        run["trained_on"] = np.frombuffer(_LOGGED_ROWS.dump_json(self._trained_on), np.uint8)
        parts = {"learner": self._learner.state(), "curve": self._curve.state(), "run": run, "best": best}
        Checkpoint(self._job, parts).save(folder)


def _warn_of_privileged_entries(space: Space) -> None:
    """Simulators give these names to what no real sensor measures."""
    for name in {"critic", "privileged_state"} & set(space.entries if isinstance(space, Dict) else ()):
        logger.warning(
            "the policy will take the entry %s, so every caller must send it. If only the simulator knows it, name it"
            " in `critic_only=` for a2c and ppo, or else in `leave_out=`",
            name,
        )


def _traits(task: Task, batch: BatchFacts) -> BatchTraits:
    return BatchTraits(
        slots=batch.slots,
        on_gpu=batch.device.startswith("cuda"),
        observation_space=task.observation_space,
        action_space=task.action_space,
    )


def _on_spare_cores(task: Task, settings: NetworkSettings) -> Task:
    slots = 1 if settings.whole_episodes else min(settings.envs, task.env.layout.limit)
    helpers = settings.helpers
    if helpers is None:
        steps_in_time = (settings.max_seconds or math.inf) / max(task.env.speed.cpu_seconds, 1e-9)
        helpers = helpers_that_pay(task.env, slots, min(settings.steps, steps_in_time))
    env = with_helpers(task.env, min(helpers, slots - 1))
    return task if env is task.env else replace(task, env=env, pool=env.pool())


def fit(algorithm: str, env: EnvSource, settings: RunSettings) -> Trained:
    """A whole run in memory: no folder, no store. Such runs often go side by side."""
    if settings.start_from:
        raise InvalidInput("start_from is for `train`: a sweep's trials begin from nothing")
    run = SimulatorRun(algorithm, env, settings, settings.model_fields_set, alone=False)
    with contextlib.closing(run):
        run.find_teacher(None)
        return run.train()
