"""The one interface of a policy, whether it runs in this process or behind a server."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from actserve_policy.description import PolicyInfo
from actserve_policy.episode import Episode
from actserve_policy.episode_ids import identified
from actserve_policy.inputs import Inputs
from actserve_policy.query import Decision, Decisions, Query
from actserve_policy.rewards import Reward


class Policy(ABC):
    """Takes and gives gymnasium's own values. Batches follow gymnasium's vector layout."""

    info: PolicyInfo
    inputs: Inputs

    @abstractmethod
    def act(self, query: Query) -> Decisions:
        """Decides a checked batch. `predict`, `sample` and their batch forms all call this."""

    @abstractmethod
    def report(self, reward: Reward, durable: bool) -> None:
        """Takes a checked reward."""

    @abstractmethod
    def episode(self, seed: int | None = None, key: str | None = None, *, episode_id: str | None = None) -> Episode:
        """Starts an episode, by default with a random id. On a server, `key` decides whether a canary answers."""

    def predict(
        self,
        observation: Any,
        mask: Any = None,
        *,
        details: bool = False,
        state: bytes | None = None,
        episode_id: str | None = None,
        step: int | None = None,
    ) -> Decision:
        """The greedy action. `mask` is true where an action is allowed, and ties go to the lowest allowed one.

        A policy with memory needs the `state` of the last decision, or an empty one to start an episode.
        `episode_id` and `step` name the decision in a server's log.
        """
        query = identified(self.inputs.single(observation, mask, details, state), episode_id, step)
        return self.act(query).row(0, self.info.action_space)

    def sample(
        self,
        observation: Any,
        mask: Any = None,
        *,
        seed: int | None = None,
        step: int | None = None,
        epsilon: float | None = None,
        details: bool = False,
        state: bytes | None = None,
        episode_id: str | None = None,
    ) -> Decision:
        """A drawn action. Its noise follows from `step` and `seed`, or else `episode_id`. With neither, it is fresh."""
        query = self.inputs.draw(self.inputs.single(observation, mask, details, state), seed, step, epsilon, episode_id)
        return self.act(query).row(0, self.info.action_space)

    def predict_batch(
        self,
        observations: Any,
        masks: Any = None,
        *,
        details: bool = False,
        states: Sequence[bytes] | None = None,
        episode_ids: Sequence[str] | None = None,
        steps: Any = None,
    ) -> Decisions:
        """`predict` for each row, with that row's state, id and step."""
        return self.act(identified(self.inputs.batch(observations, masks, details, states), episode_ids, steps))

    def sample_batch(
        self,
        observations: Any,
        masks: Any = None,
        *,
        seeds: Any = None,
        steps: Any = None,
        epsilon: float | None = None,
        details: bool = False,
        states: Sequence[bytes] | None = None,
        episode_ids: Sequence[str] | None = None,
    ) -> Decisions:
        """`sample` for each row, with that row's seed, step, state and id."""
        query = self.inputs.batch(observations, masks, details, states)
        return self.act(self.inputs.draw(query, seeds, steps, epsilon, episode_ids))

    def reward(
        self,
        episode_id: str,
        step: int,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        observation: Any = None,
        durable: bool = False,
        reward_id: str | None = None,
        version: int | None = None,
    ) -> None:
        """Reports what followed a decision to the server's log. `observation` is kept if the episode was truncated.

        It is sent in the background, and a failure is raised by a later reward or by the client's `flush` or `close`.
        With `durable`, it returns once the reward is stored. A step may get several rewards: equal ones count once, as
        retries, unless each has a `reward_id` of its own. `version` is the one that decided, for the metrics.
        """
        checked = Reward.checked(
            self.inputs,
            episode_id=episode_id,
            step=step,
            value=reward,
            terminated=terminated,
            truncated=truncated,
            observation=observation,
            reward_id=reward_id,
            version=version,
        )
        self.report(checked, durable)
