"""The learner under A2C and PPO: collect a rollout with the current agent, update the agent on it, and repeat."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.pool import Stopped
from actserve_policy.bundle import Bundle
from actserve_policy.inputs import Inputs
from actserve_trainer.deep.agent_learner import AgentLearner, output_for, torch_state
from actserve_trainer.deep.collector import Collector
from actserve_trainer.deep.cuda_graph import capture
from actserve_trainer.deep.episode_sums import EpisodeSums
from actserve_trainer.deep.gymnasium_batch import GymnasiumBatch
from actserve_trainer.deep.rollout import EnvBatch
from actserve_trainer.deep.sizing import check_size, device_for
from actserve_trainer.deep.snapshots import load, save
from actserve_trainer.deep.tensor_batch import TensorBatch
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.tensor_selection import find_tensor_env
from actserve_trainer.run.learner import Arrays, Candidate, Diverged, EndedEpisodes, Findings
from actserve_trainer.settings.networks import A2CSettings, PPOSettings

_PAUSE_SECONDS = 0.5


class DeepLearner(AgentLearner):
    def __init__(self, task: Task, settings: A2CSettings | PPOSettings) -> None:
        self._task = task
        self.device = device_for(task, settings)
        self.steps = 0
        self._least_progress = 0.0
        inputs = Inputs("its space", task.describe("deep", output_for(task.action_space), None))
        device = torch.device(self.device.kind)
        with torch_state(settings.threads):
            make_tensor_env = find_tensor_env(task, settings, inputs)
            check_size(task, settings, make_tensor_env is not None)
            super().__init__(task, settings, device)
            agent = self._agent
            self._envs: EnvBatch = (
                GymnasiumBatch(task, settings, agent.pack, inputs, device)
                if make_tensor_env is None
                else TensorBatch(make_tensor_env(device), task, settings, agent.pack, self._generator)
            )
            self._collector = Collector(agent, self._envs, self._generator, self._acting)
            self._sums = EpisodeSums(agent, self._envs.size)
            self._iterate: Callable[[], Tensor] = self._play_and_learn
            if self.device.kind == "cuda" and make_tensor_env is not None:
                start = self.state()
                self._iterate = capture(self._play_and_learn, self._generator)
                self.restore(start)
        self.engine = self._envs.engine

    def _acting(self) -> AbstractContextManager[None]:
        """Inference mode makes every call cheaper. A graph gains nothing from it, and would leave inference tensors in
        the default generator, where a caller's own capture could not write to them."""
        return torch.inference_mode() if self.device.kind == "cpu" else nullcontext()

    @property
    def progress(self) -> float:
        return min(1.0, max(self.steps / self._settings.steps, self._least_progress))

    def catch_up(self, progress: float) -> None:
        self._least_progress = progress

    def _play_and_learn(self) -> Tensor:
        """Gives the three sums of `EpisodeSums.add`, and the gradient's length."""
        rollout = self._collector.collect()
        with self._acting():
            sums = self._sums.add(rollout.outcomes)
        updated = self._algorithm.update(rollout)
        self._last = rollout, updated  # where a graph replays this, it fills the same tensors
        with self._acting():
            self._agent.observe(rollout.rows)  # last, so that the update is of the very policy that acted
            return torch.cat([sums, updated.gradient_norm[None]])

    def advance(self, until: float) -> EndedEpisodes:
        steps, returns, lengths = [], [], []
        with self._torch():
            if not self._envs.resume():
                self._sums.restart()
                for held in self._collector.state.values():
                    held.zero_()
            pause = time.monotonic() + _PAUSE_SECONDS
            while self.progress < min(until, 1) and time.monotonic() < pause:
                before = self._generator.get_state() if isinstance(self._envs, GymnasiumBatch) else None
                self._algorithm.optimizer.prepare(self._updates, self.progress)
                try:
                    total, episodes, length, norm = self._iterate().tolist()  # on a GPU, an update's only wait
                except (Stopped, EnvFailed) as error:
                    assert before is not None
                    self._generator.set_state(before)  # so the state is that of the last whole update
                    if isinstance(error, Stopped):
                        break
                    raise
                self._updates += 1
                assert self._last is not None
                self.steps += len(self._last[0].draws)
                if not math.isfinite(total):
                    raise Diverged(f"{self._task.spec.id} gave a reward that is not finite, by step {self.steps:,}")
                if not math.isfinite(norm):
                    raise Diverged(f"the loss is no longer finite at step {self.steps:,}")
                if episodes:
                    steps.append(self.steps)
                    returns.append(total / episodes)
                    lengths.append(length / episodes)
        return EndedEpisodes(np.array(steps, np.int64), np.array(returns, np.float64), np.array(lengths, np.float64))

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        parameters = self.parameters()
        # A user's tensor environment may only be close to the task, so there gymnasium's picks the policy.
        if isinstance(self._envs, TensorBatch) and self._settings.tensor_env == "auto":
            with self._torch(), self._acting():
                return Candidate(parameters, self._envs.greedy_return(self._agent, self._settings.eval_episodes))
        return Candidate(parameters, play(parameters))

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            self._load(bundle)
            # One rollout tells the unit that the critic is to learn in.
            rollout = self._collector.collect()
            self._sums.add(rollout.outcomes)
            self.steps += len(rollout.draws)
            self._rescale_critic()

    def findings(self, parameters: Arrays) -> Findings:
        return Findings()

    def _tensors(self) -> dict[str, Tensor]:
        carried = {f"carried.{name}": held for name, held in self._collector.state.items()}
        learning = self._sums.tensors() | self._algorithm.optimizer.adam.tensors()
        return self._agent.policy_tensors() | self._agent.statistics() | learning | carried

    def state(self) -> Arrays:
        with self._torch():
            tensors = self._tensors() | {"generator": self._generator.get_state()}
            return save(tensors) | self._envs.state() | {"counts": np.array([self.steps, self._updates])}

    def restore(self, state: Arrays) -> None:
        with self._torch():
            self._envs.restore(state)
            generator = self._generator.get_state()
            load(self._tensors() | {"generator": generator}, {"open_lengths": np.zeros(self._envs.size)} | state)
            self._generator.set_state(generator)
            self.steps, self._updates = state["counts"].tolist()

    def close(self) -> None:
        self._task.pool.close()
