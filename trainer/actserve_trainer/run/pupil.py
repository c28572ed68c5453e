"""A network that learns from a teacher in a simulator, by DAgger (Ross et al., 2011).

A clone of the teacher's own play drifts into states that the teacher never reached, and is lost there. So the teacher
plays only the first episodes. Then the pupil plays, the teacher says what it would have done, and the pupil learns from
all steps so far.
"""

import dataclasses
import logging
import math
import time
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from actserve_evaluation.environments.pool import Stopped
from actserve_evaluation.episodes import Actor, actor_of
from actserve_policy.bundle import Bundle
from actserve_policy.spaces import byte_count
from actserve_trainer.algorithms.cloning import Cloning
from actserve_trainer.data.snapshots import load, save
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.envs.task import Task
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.devices import Device
from actserve_trainer.run.learner import NO_EPISODES, Arrays, EndedEpisodes, Report
from actserve_trainer.run.network_learner import AlgorithmClass, NetworkLearner, check_finite
from actserve_trainer.run.scoring import greedy_actor
from actserve_trainer.run.sizing import check_network_size
from actserve_trainer.settings.cloning import CloningSettings, settings_to_clone
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.logged_steps import trajectory_of
from actserve_trainer.sources.logs import batch_steps
from actserve_trainer.sources.teacher import labelled, steps_of
from actserve_trainer.traffic.steps import Steps

_PAUSE_SECONDS = 0.5
_ROUNDS = 20
_LONGEST_ROUND = 2500
_TEACHER_ROUNDS = 2
_OBSERVATION_BYTES = 2**28
_COUNTERS = "steps", "_episodes", "_gradient_steps"
_MOST_CLONING_STEPS = 20_000

logger = logging.getLogger(__name__)


class Pupil(NetworkLearner):
    algorithm: Cloning
    engine = "a teacher"
    steps_between_evaluations = 0
    teacher: Actor
    """Its owner sets it before training."""

    def __init__(self, make: AlgorithmClass, task: Task, settings: CloningSettings, device: Device) -> None:
        check_network_size(task, settings, batch_steps(settings))
        super().__init__(make, task, settings, torch.device(device.kind), slots=0)
        self.device = device
        self.steps = 0
        self._task = task
        self._episodes = 0
        self._gradient_steps = 0
        self._all_gradient_steps = settings.gradient_steps_for(settings.steps)
        self._least_progress = 0.0
        self._lessons: Steps | None = None
        self._untrained = self.parameters()
        description = task.describe("pupil", self.output, None)
        self._description = description.model_copy(update={"state": self.state_tensors})

    @property
    def progress(self) -> float:
        """By gradient steps, since those come after the play that they learn from."""
        return min(1.0, max(self._gradient_steps / self._all_gradient_steps, self._least_progress))

    def catch_up(self, progress: float) -> None:
        self._least_progress = progress

    def advance(self, until: float) -> EndedEpisodes:
        """It pauses after each round of play."""
        pause = time.monotonic() + _PAUSE_SECONDS
        with self._torch():
            while self.progress < min(until, 1) and time.monotonic() < pause:
                if self._lessons and self._gradient_steps < self._gradient_steps_due:
                    self._update_on(self._lessons)
                    continue
                try:
                    return self._play()
                except Stopped:
                    break
        return NO_EPISODES

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            if not self._take_weights(bundle):
                clone(bundle, self.policy, self._task, self._settings, self.device)

    def untrained(self) -> Arrays:
        return self._untrained

    def state(self) -> Arrays:
        state = save(self.algorithm.state_dict() | {"generator": self._generator.get_state()})
        state |= {name: np.array(getattr(self, name)) for name in _COUNTERS}
        return state | (_arrays_of(self._lessons) if self._lessons else {})

    def restore(self, state: Arrays) -> None:
        generator = self._generator.get_state()
        load(self.algorithm.state_dict() | {"generator": generator}, state)
        self._generator.set_state(generator)
        for name in _COUNTERS:
            setattr(self, name, int(state[name]))
        self._lessons = _steps_in(state) if self.steps else None

    def migrated(self, arrays: Arrays) -> Arrays:
        return arrays

    def close(self) -> None:
        self._task.pool.close()

    @property
    def _gradient_steps_due(self) -> float:
        """The gradient steps that are due for the play so far. Under a time budget there is one for every ten steps."""
        budget = self._settings.steps
        if self._settings.max_seconds:
            budget = min(budget, 10 * self._all_gradient_steps)
        return self._all_gradient_steps * self.steps / budget

    def _play(self) -> EndedEpisodes:
        """A round of whole episodes. If the environment stops or fails, nothing has changed."""
        task = self._task
        settings = self._settings
        round_steps = min(settings.steps / _ROUNDS, _LONGEST_ROUND)
        # A better pupil's episodes may be far longer, so their number at most doubles those so far.
        length = self.steps / self._episodes if self._episodes else task.spec.max_episode_steps
        count = min(math.ceil(min(round_steps, settings.steps - self.steps) / length), self._episodes + 1)
        seeds = [training_seed(settings.seed, self._episodes + number) for number in range(count)]
        driver = self.teacher
        if self.steps >= _TEACHER_ROUNDS * round_steps:
            driver = greedy_actor(self._description, self.outputs(self.parameters()))
        games = task.player().play(driver, seeds, record=task.spec.max_episode_steps)
        outcomes = [episode for outcome in games for episode in outcome.episodes]
        played = steps_of(outcomes, task.observation_space)
        played = labelled(played, self.teacher, task.observation_space, np.array([each.seed for each in outcomes]))

        self.algorithm.remember(self._trajectory(played))
        lessons = Steps.joined([self._lessons, played]) if self._lessons else played
        oldest = min(len(lessons) - _OBSERVATION_BYTES // byte_count(task.observation_space), lessons.starts[-1])
        self._lessons = lessons.episodes(lessons.starts >= oldest) if oldest > 0 else lessons
        ended = played.summary(self.steps)
        self.steps += len(played)
        self._episodes += count
        self._reports.append(Report(self.steps, {"return/training": float(ended.returns.mean())}))
        return ended

    def _update_on(self, lessons: Steps) -> None:
        """One update, on episodes drawn from all so far."""
        order = np.random.default_rng([self._settings.seed, self._gradient_steps]).permutation(len(lessons.ends))
        enough = np.searchsorted(lessons.lengths[order].cumsum(), batch_steps(self._settings)) + 1
        data = self._trajectory(lessons.episodes(order[:enough]))
        figures = self.algorithm.update(data, self._progress.fill_(self.progress))
        scalars = {name: figure.item() for name, figure in figures.items()}
        check_finite(scalars, self.steps)
        self._gradient_steps += self.algorithm.gradient_steps(data.rewards.numel())
        self._reports.append(Report(self.steps, scalars))

    def _trajectory(self, steps: Steps) -> Trajectory:
        device = self._progress.device
        on_cpu = self.policy if device.type == "cpu" else self._copy_on_cpu()
        data = trajectory_of(steps, self._settings.rollout_steps, on_cpu)
        moved: Trajectory = tree_map_only(Tensor, lambda tensor: tensor.to(device), data)
        return moved


def clone(bundle: Bundle, policy: PolicyNetwork, task: Task, settings: NetworkSettings, device: Device) -> int:
    """Teaches the policy to play as the bundle does, in a fifth of a run's steps at most. Gives the steps it took."""
    steps = min(settings.steps // 5 + 1, _MOST_CLONING_STEPS)
    logger.info("its weights do not fit this network, so it is cloned first, in about %s steps", f"{steps:,}")
    pupil = Pupil(partial(Cloning, policy=policy), task, settings_to_clone(settings, steps), device)
    pupil.teacher = actor_of(bundle.open("teacher", 1))
    while pupil.progress < 1:
        pupil.advance(1)
        if task.pool.should_stop():
            raise Stopped
    return pupil.steps


def _arrays_of(steps: Steps) -> Arrays:
    arrays: Arrays = {}
    for field in dataclasses.fields(Steps):
        held = getattr(steps, field.name)
        if isinstance(held, list):
            arrays |= {f"lessons.{field.name}.{number}": leaf for number, leaf in enumerate(held)}
        elif held is not None:
            arrays[f"lessons.{field.name}"] = held
    return arrays


def _steps_in(arrays: Arrays) -> Steps:
    fields = {}
    for field in dataclasses.fields(Steps):
        name = f"lessons.{field.name}"
        leaves = sum(key.startswith(f"{name}.") for key in arrays)
        fields[field.name] = [arrays[f"{name}.{number}"] for number in range(leaves)] or arrays.get(name)
    return Steps(**fields)  # type: ignore[arg-type]
