"""One episode's calls, to a policy in this process or behind a server."""

import secrets
from collections.abc import Callable
from typing import Any, Self

from actserve_policy.episode_ids import checked_id, identified
from actserve_policy.errors import InvalidInput
from actserve_policy.inputs import Inputs
from actserve_policy.numbers import counter
from actserve_policy.query import Decision, Decisions, Query
from actserve_policy.rewards import Reward


class EpisodeProgress:
    """An episode's id, step and state. It makes each step's query, and moves on only when that is answered."""

    def __init__(self, inputs: Inputs, seed: int | None, episode_id: str | None) -> None:
        self._inputs = inputs
        self._seed = None if seed is None else counter(seed, "seed")
        self.episode_id = secrets.token_hex(12) if episode_id is None else checked_id(episode_id)
        self._step = 0
        self._version = 0
        self._state: bytes | None = b""  # only the first answer tells whether the episode's version has memory

    def predict(self, observation: Any, mask: Any, details: bool) -> Query:
        return identified(self._inputs.single(observation, mask, details, self._state), self.episode_id, self._step)

    def sample(self, observation: Any, mask: Any, epsilon: float | None, details: bool) -> Query:
        query = self._inputs.single(observation, mask, details, self._state)
        return self._inputs.draw(query, self._seed, self._step, epsilon, self.episode_id)

    def answered(self, decisions: Decisions) -> Decision:
        self._step += 1
        self._version = decisions.version
        decision = decisions.row(0, self._inputs.action_space)
        decision.state = decision.state or None
        self._state = decision.state
        return decision

    def reward(self, value: Any, terminated: Any, truncated: Any, observation: Any, reward_id: Any) -> Reward:
        """For the last step that was answered."""
        if not self._step:
            raise InvalidInput("a reward is for the episode's last step, but it has taken none yet")
        return Reward.checked(
            self._inputs,
            episode_id=self.episode_id,
            step=self._step - 1,
            value=value,
            terminated=terminated,
            truncated=truncated,
            observation=observation,
            reward_id=reward_id,
            version=self._version,
        )


class Episode:
    """Stays on one version, carries its state, and counts the answered steps. Not for two threads."""

    def __init__(
        self, progress: EpisodeProgress, act: Callable[[Query], Decisions], report: Callable[[Reward, bool], None]
    ) -> None:
        self._progress = progress
        self._act = act
        self._report = report
        self.id = progress.episode_id
        """Its `episode_id` in a server's decision log."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees what the episode holds, which in this process is nothing."""

    def predict(self, observation: Any, mask: Any = None, *, details: bool = False) -> Decision:
        return self._progress.answered(self._act(self._progress.predict(observation, mask, details)))

    def sample(
        self, observation: Any, mask: Any = None, *, epsilon: float | None = None, details: bool = False
    ) -> Decision:
        return self._progress.answered(self._act(self._progress.sample(observation, mask, epsilon, details)))

    def reward(
        self,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        observation: Any = None,
        durable: bool = False,
        reward_id: str | None = None,
    ) -> None:
        """`Policy.reward` for the last step."""
        self._report(self._progress.reward(reward, terminated, truncated, observation, reward_id), durable)
