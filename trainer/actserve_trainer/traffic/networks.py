"""PPO on logged episodes."""

import math
from collections.abc import Generator

import numpy as np
import torch

from actserve_policy.bundle import Bundle
from actserve_policy.spaces import Array
from actserve_trainer.deep.agent_learner import AgentLearner
from actserve_trainer.deep.episode_sums import EpisodeSums
from actserve_trainer.deep.rollout import Outcomes
from actserve_trainer.deep.sizing import check_agent_size
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import Diverged
from actserve_trainer.traffic.rollouts import rollout_of
from actserve_trainer.traffic.settings import PPOTrafficSettings
from actserve_trainer.traffic.steps import Steps

_UPDATES, _MOST_PASSES = 40, 8


class PPOTrafficLearner(AgentLearner):
    steps_remembered = 0

    def __init__(self, spaces: Spaces, settings: PPOTrafficSettings) -> None:
        self._batch_steps, self._passes = settings.envs * settings.rollout_steps, settings.passes
        check_agent_size(spaces, settings, self._batch_steps)
        super().__init__(spaces, settings, torch.device("cpu"))
        with self._torch():
            self._sums = EpisodeSums(self._agent, 1)
        self._critic_in_rewards = False
        self._waiting: list[Steps] = []

    def start_from(self, bundle: Bundle) -> None:
        with self._torch():
            self._load(bundle)
        self._critic_in_rewards = True

    def fit(self, steps: Steps) -> Generator[float, None, None]:
        rng = np.random.default_rng(self._settings.seed)
        passes = self._passes or min(math.ceil(_UPDATES * self._batch_steps / len(steps)), _MOST_PASSES)
        done = 0
        for _ in range(passes):
            for episodes in self._batches(steps, rng.permutation(len(steps.ends))):
                self._update(batch := steps.episodes(episodes), done / (passes * len(steps)))
                done += len(batch)
                yield done / (passes * len(steps))

    def recall(self, steps: Steps) -> None:
        """Each step is learnt from once."""

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        self._waiting.append(steps)
        if sum(map(len, self._waiting)) < self._batch_steps:
            return False
        steps, self._waiting = Steps.joined(self._waiting), []
        for episodes in self._batches(steps, np.arange(len(steps.ends))):
            self._update(steps.episodes(episodes), progress or 0)
        return True

    def _batches(self, steps: Steps, episodes: Array) -> list[Array]:
        """Whole episodes, in batches of about equal size that are seldom smaller than a rollout."""
        lengths = steps.lengths[episodes]
        numbers = (lengths.cumsum() - lengths) * max(1, len(steps) // self._batch_steps) // len(steps)
        return np.split(episodes, np.flatnonzero(np.diff(numbers)) + 1)

    def _update(self, steps: Steps, progress: float) -> None:
        with self._torch():
            rewards, ended = torch.tensor(steps.rewards).float()[:, None], torch.tensor(steps.ended)[:, None]
            self._sums.add(Outcomes(rewards, ended, ended, ended[:0], []))
            if self._critic_in_rewards:
                self._rescale_critic()
                self._critic_in_rewards = False
            rollout = rollout_of(steps, self._agent)
            self._algorithm.optimizer.prepare(self._updates, progress)
            updated = self._algorithm.update(rollout)
            if not updated.gradient_norm.isfinite():
                raise Diverged("the loss is no longer finite: check the sizes of the rewards and observations")
            self._updates, self._last = self._updates + 1, (rollout, updated)
            self._agent.observe(rollout.rows)
