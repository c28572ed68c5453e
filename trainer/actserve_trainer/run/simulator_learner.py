"""A network that learns in a simulator: collect a rollout with the current policy, update on it, and repeat."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import numpy as np
import torch
from torch import Tensor

from actserve_evaluation.environments.batched.batch_pool import BatchPool
from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.pool import Stopped
from actserve_policy.bundle import Bundle
from actserve_policy.description import output_for
from actserve_policy.errors import InvalidInput
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import byte_count
from actserve_trainer.data.snapshots import load, save
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.batch import EnvBatch
from actserve_trainer.envs.gymnasium_batch import GymnasiumBatch
from actserve_trainer.envs.simulator_batch import SimulatorBatch
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.tensor_batch import TensorBatch
from actserve_trainer.envs.tensor_selection import find_tensor_env
from actserve_trainer.migrations.flat_vectors import migrated_parameters, migrated_state
from actserve_trainer.networks.layers import HiddenLayers, in_bfloat16
from actserve_trainer.run.compiling import compile_method
from actserve_trainer.run.cuda_graph import CapturedUpdate, capture
from actserve_trainer.run.learner import Arrays, Candidate, Diverged, EndedEpisodes, Report
from actserve_trainer.run.network_learner import AlgorithmClass, NetworkLearner, check_finite, torch_state
from actserve_trainer.run.sizing import check_size, device_for, uses_bfloat16
from actserve_trainer.settings.networks import NetworkSettings, PPOSettings
from actserve_trainer.sources.collector import Collector
from actserve_trainer.sources.source import Rollouts

_PAUSE_SECONDS = 0.5
_COMPARED_EPISODES = 128
_EVALUATION_CALLS = 3
"""Evaluations step a tensor environment at most so many times as often as training does."""
_WARM_UP_STEPS = 20_000
_WARM_UP_BYTES = 2**28

logger = logging.getLogger(__name__)


def _check_fits_a_batch(task: Task, settings: NetworkSettings) -> None:
    if settings.whole_episodes:
        raise InvalidInput(f"monte-carlo returns take one episode at a time, but {task.spec.id} is a batch")
    if settings.tensor_env not in ("auto", "off"):
        raise InvalidInput(f"{task.spec.id} is a batch, which needs no `tensor_env=`")


class SimulatorLearner(NetworkLearner):
    def __init__(self, make: AlgorithmClass, task: Task, settings: NetworkSettings) -> None:
        self.steps = 0
        self._task = task
        self._least_progress = 0.0
        self._tensor_env_differs = False
        inputs = Inputs("its space", task.describe("network", output_for(task.action_space), None))
        if task.env.batch:
            _check_fits_a_batch(task, settings)
        with torch_state(settings.threads):
            make_tensor_env = find_tensor_env(task, settings, inputs)
            check_size(task, settings, make_tensor_env is not None)
            self.device = device_for(task, settings, make_tensor_env is not None)
            self._graphed = self.device.kind == "cuda" and not (settings.whole_episodes or task.env.game)
            device = torch.device(self.device.kind)
            slots = 1 if settings.whole_episodes else settings.envs
            if make_tensor_env is None:
                slots = 0 if task.env.game else min(slots, task.env.layout.limit)
            super().__init__(make, task, settings, device, slots)
            self._envs: EnvBatch | None = None
            if make_tensor_env is not None:
                self._envs = TensorBatch(make_tensor_env(device), task, slots, settings.rollout_steps, self._generator)
            elif isinstance(task.pool, BatchPool):
                self._envs = SimulatorBatch(task.pool, device)
            elif not task.env.game:
                self._envs = GymnasiumBatch(task, slots, inputs, device)
            self.collector = self._collector_in(self._envs) if self._envs else self._collector_of_games(inputs)
            self._iterate: Callable[[], Tensor] = self._play_and_learn
            self._update: Callable[[Trajectory], Tensor] = self._learn
            self._speed_up()
        self.engine = self.collector.engine
        self._untrained = {name: tensor.clone() for name, tensor in self.policy.state_dict().items()}

    @property
    def progress(self) -> float:
        return min(1.0, max(self.steps / self._settings.steps, self._least_progress))

    @property
    def steps_between_evaluations(self) -> int:
        """A tensor environment's step takes about as long for one episode as for hundreds, so its calls count."""
        envs = self._envs
        return envs.size * envs.step_limit // _EVALUATION_CALLS if isinstance(envs, TensorBatch) else 0

    def catch_up(self, progress: float) -> None:
        self._least_progress = progress

    def advance(self, until: float) -> EndedEpisodes:
        steps = []
        returns = []
        lengths = []
        with self._torch():
            if not self.collector.rewind():
                self.algorithm.forget_open_episodes()
            pause = time.monotonic() + _PAUSE_SECONDS
            while self.progress < min(until, 1) and time.monotonic() < pause:
                try:
                    scalars = self._next_update()
                except Stopped:
                    break
                episodes = scalars.pop("episodes")
                total_return = scalars.pop("returns")
                total_length = scalars.pop("lengths")
                if not math.isfinite(total_return):
                    raise Diverged(f"{self._task.spec.id} gave a reward that is not finite, by step {self.steps:,}")
                check_finite(scalars, self.steps)
                if episodes:
                    steps.append(self.steps)
                    returns.append(total_return / episodes)
                    lengths.append(total_length / episodes)
                    scalars |= {"return/training": returns[-1], "episode/length": lengths[-1]}
                self._reports.append(Report(self.steps, scalars | self.collector.take_scalars()))
        return EndedEpisodes(np.array(steps, np.int64), np.array(returns, np.float64), np.array(lengths, np.float64))

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        parameters = self.parameters()
        if isinstance(self._envs, TensorBatch) and self._settings.tensor_env == "auto":
            return Candidate(parameters, self._tensor_returns(self._settings.eval_episodes).mean().item())
        # A user's tensor environment may only approximate the task, so the gymnasium one chooses the policy.
        mean_return = play(parameters)
        if isinstance(self._envs, TensorBatch) and math.isfinite(mean_return) and not self._tensor_env_differs:
            self._compare_tensor_env(mean_return)
        return Candidate(parameters, mean_return)

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            if not self._take_weights(bundle):
                from actserve_trainer.run.pupil import clone

                self._check_can_clone()
                self.steps += clone(bundle, self.policy, self._task, self._settings, self.device)
                self._start_as_clone()
                self.collector.rewind()
            self._settle(self._first_rollouts())

    def untrained(self) -> Arrays:
        return save(self._untrained)

    def state(self) -> Arrays:
        tensors = self._tensors() | {"generator": self._generator.get_state()}
        return save(tensors) | self.collector.state() | {"steps": np.array(self.steps)}

    def restore(self, state: Arrays) -> None:
        with self._torch():
            self.collector.restore(state)
            generator = self._generator.get_state()
            load(self._tensors() | {"generator": generator}, state)
            self._generator.set_state(generator)
            self.steps = int(state["steps"])

    def migrated(self, arrays: Arrays) -> Arrays:
        declared = self._task.env.facts.declared_actions or self._task.action_space
        if "counts" in arrays:
            return migrated_state(arrays, self.algorithm, declared)
        return migrated_parameters(arrays, self.policy, declared)

    def close(self) -> None:
        self._task.pool.close()

    def _collector_in(self, envs: EnvBatch) -> Rollouts:
        envs.reset(self._settings.seed)
        first_state = self.policy.initial_state(envs.size)
        return Collector(envs, self._settings, first_state, self._generator, self._acting, self._graphed)

    def _collector_of_games(self, inputs: Inputs) -> Rollouts:
        from actserve_trainer.sources.games import GameCollector  # a run without games need not wait for pyarrow
        from actserve_trainer.sources.self_play import SelfPlayCollector

        if isinstance(self._settings, PPOSettings) and self._settings.self_play:
            return SelfPlayCollector(self._task, self._settings, inputs, self.policy, self._progress)
        return GameCollector(self._task, self._settings, inputs)

    def _first_rollouts(self) -> Iterator[Trajectory]:
        """Rollouts for the critic's warm-up: at least one, and up to a tenth of the run."""
        fitting = _WARM_UP_BYTES // byte_count(self._task.observation_space)
        end = self.steps + max(1, min(self._settings.steps // 10, _WARM_UP_STEPS, fitting))
        while self.steps < end:
            data = self.collector.next(self.policy)
            self.collector.totals(data)
            self.steps += self.collector.steps
            yield data

    def _speed_up(self) -> None:
        """Lower precision, torch's compiler and CUDA graphs, each where it applies."""
        stacks = [module for module in self.algorithm.modules() if isinstance(module, HiddenLayers)]
        self._bfloat16_layers = stacks if uses_bfloat16(self._settings, self.device) else []
        if self._settings.compile:
            for name in "act", "predict", "next_values":
                compile_method(self.policy, name)
            if isinstance(self._envs, TensorBatch):
                compile_method(self._envs, "transition")
        if self._graphed and isinstance(self._envs, TensorBatch):
            start = self.state()
            self._iterate = capture(self._play_and_learn, self._generator)
            self.restore(start)
        elif self._graphed:
            self._update = CapturedUpdate(self._learn, self._generator, self._tensors())

    def _tensor_returns(self, episodes: int) -> Tensor:
        assert isinstance(self._envs, TensorBatch)
        with self._torch(), self._acting():
            return self._envs.greedy_returns(self.policy, episodes, self._graphed)

    def _compare_tensor_env(self, gymnasium_return: float) -> None:
        """Warns once if gymnasium's mean lies beyond nearly all returns in the user's tensor environment."""
        returns = self._tensor_returns(_COMPARED_EPISODES)
        mean = returns.mean().item()
        slack = returns.std().item() + 0.05 * abs(mean)
        if not returns.min() - slack <= gymnasium_return <= returns.max() + slack:
            self._tensor_env_differs = True
            logger.warning(
                "the policy scores %.4g in the tensor environment, but %.4g in %s. So the two differ, and it is"
                " learning another task: compare their starts, moves, rewards and observations",
                *(mean, gymnasium_return, self._task.spec.id),
            )

    def _next_update(self) -> dict[str, float]:
        """If the environment stops or fails, the state stays that of the last whole update."""
        before = None if isinstance(self._envs, TensorBatch) else self._generator.get_state()
        self._progress.fill_(self.progress)
        try:
            values = self._iterate().tolist()  # on a GPU, an update's only wait
        except (Stopped, EnvFailed):
            assert before is not None
            self._generator.set_state(before)
            raise
        self.steps += self.collector.steps
        return dict(zip(self._scalar_names, values, strict=True))

    def _play_and_learn(self) -> Tensor:
        with in_bfloat16(self._bfloat16_layers):
            return self._update(self.collector.next(self.policy))

    def _learn(self, data: Trajectory) -> Tensor:
        """The scalars of one update, as one tensor. Where a CUDA graph replays this, their names stay as noted."""
        self.algorithm.remember(data)
        scalars = self.algorithm.update(data, self._progress)
        with self._acting():
            scalars |= self.collector.totals(data)
            self._scalar_names = list(scalars)
            return torch.stack(list(scalars.values()))

    def _acting(self) -> AbstractContextManager[None]:
        """Inference mode makes every call cheaper. A graph gains nothing from it, and would leave inference tensors in
        the default generator, where a caller's own capture could not write to them."""
        return torch.inference_mode() if self.device.kind == "cpu" else torch.no_grad()

    def _tensors(self) -> dict[str, Tensor]:
        return self.algorithm.state_dict() | self.collector.tensors()
