"""One open PettingZoo environment. Its agents act together or take turns, and nothing else needs to know which."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from actserve_evaluation.environments.instance import EnvRecipe, TimeStep, entry_of
from actserve_evaluation.environments.masks import MaskReader
from actserve_evaluation.environments.spaces import action_space_from_gymnasium
from actserve_policy.actions import unpacked_one
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import BRANCHES, Array, Discrete, Space

Turns: TypeAlias = list[tuple[int, TimeStep]]
"""The seats of the agents that act next, and those whose episodes have just ended.

A reward is all that the agent has got since it last acted.
"""

_CHECKING_WRAPPERS = {"OrderEnforcingWrapper", "AssertOutOfBoundsWrapper", "TerminateIllegalWrapper"}


class Game(ABC):
    """Seats are numbered as in `possible_agents`. The game is over once no agent is to act."""

    kind: str
    """For a person to read."""

    def __init__(self, env: Any, recipe: EnvRecipe) -> None:
        self.env = env
        self.name = recipe.maker.id
        if not getattr(env, "possible_agents", None):
            raise InvalidInput(f"{self.name} has no possible_agents: list every agent that may ever join there")
        self.agents = list(env.possible_agents)
        self.action_spaces = [action_space_from_gymnasium(env.action_space(agent)) for agent in self.agents]
        self._seats = {agent: seat for seat, agent in enumerate(self.agents)}
        self._as_actions = list(map(_action_maker, self.action_spaces))
        self._read_masks = [MaskReader(self.name, None, space) for space in self.action_spaces]
        self._info_keys = recipe.info_keys

    @abstractmethod
    def reset(self, seed: int) -> Turns: ...

    @abstractmethod
    def step(self, actions: Mapping[int, Any]) -> Turns:
        """Takes the action of each agent that is to act, as a number or nested lists, `packed` if it has parts."""

    @abstractmethod
    def waiting(self) -> Turns:
        """For a game that is cut off: the last turns of the agents that were not to act next."""

    def _turn(
        self, agent: Any, observation: Any, reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]
    ) -> tuple[int, TimeStep]:
        seat = self._seats[agent]
        ended = bool(terminated or truncated)
        mask = self._read_masks[seat](observation, info, "step") if not ended else None
        numbers = self._numbers(info) if self._info_keys else None
        return seat, TimeStep(observation, mask, float(reward), bool(terminated), ended, numbers)

    def _numbers(self, info: Mapping[str, Any]) -> dict[str, float]:
        entries = {key: entry_of(info, key) for key in self._info_keys}
        return {key: np.asarray(entry, float).item() for key, entry in entries.items() if entry is not None}


class ParallelGame(Game):
    kind = "PettingZoo's parallel API"

    def reset(self, seed: int) -> Turns:
        observations, infos = self.env.reset(seed=seed)
        self._acting: list[Any] = []
        return self._turns(observations, {}, {}, {}, infos)

    def step(self, actions: Mapping[int, Any]) -> Turns:
        given = {self.agents[seat]: self._as_actions[seat](action) for seat, action in actions.items()}
        return self._turns(*self.env.step(given))

    def waiting(self) -> Turns:
        return []

    def _turns(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> Turns:
        """An agent that has left `agents` without being truncated is terminated."""
        present = dict.fromkeys(self.env.agents)
        turns = []
        for agent in dict.fromkeys(self._acting) | present:
            truncated = truncations.get(agent, False)
            terminated = terminations.get(agent, False) or not (truncated or agent in present)
            observation = None if terminated else observations.get(agent)
            turns.append(
                self._turn(agent, observation, rewards.get(agent, 0), terminated, truncated, infos.get(agent, {}))
            )
        self._acting = [self.agents[seat] for seat, turn in turns if not turn.ended]
        return turns


class TurnBasedGame(Game):
    kind = "PettingZoo's turn-based API"

    def __init__(self, env: Any, recipe: EnvRecipe) -> None:
        super().__init__(env, recipe)
        # These take longer than most games do. A move that the mask allows need not pass through them.
        self._inner = env
        while type(self._inner).__name__ in _CHECKING_WRAPPERS:
            self._inner = self._inner.env
        self._mask: Array | None = None
        """Of the agent that is to act."""

    def reset(self, seed: int) -> Turns:
        self.env.reset(seed=seed)
        return self._until_one_acts()

    def step(self, actions: Mapping[int, Any]) -> Turns:
        ((seat, action),) = actions.items()
        space = self.action_spaces[seat]
        mask = self._mask
        is_allowed = mask is not None and isinstance(space, Discrete) and mask[action - space.start]
        (self._inner if is_allowed else self.env).step(self._as_actions[seat](action))
        return self._until_one_acts()

    def waiting(self) -> Turns:
        env = self._inner
        turns = []
        for agent in env.agents:
            if agent != env.agent_selection:
                terminated = env.terminations[agent]
                observation = None if terminated else env.observe(agent)
                reward = env._cumulative_rewards[agent]
                turns.append(self._turn(agent, observation, reward, terminated, True, env.infos[agent]))
        return turns

    def _until_one_acts(self) -> Turns:
        """An agent whose episode has ended gets one more turn, for its last reward."""
        env = self._inner
        turns = []
        while env.agents:
            agent = env.agent_selection
            seat, turn = self._turn(agent, *env.last(not env.terminations[agent]))
            turns.append((seat, turn))
            if not turn.ended:
                self._mask = turn.mask
                break
            env.step(None)
        return turns


def open_game(env: Any, recipe: EnvRecipe) -> Game:
    adapter = TurnBasedGame if isinstance(env, sys.modules["pettingzoo"].AECEnv) else ParallelGame
    return adapter(env, recipe)


def _action_maker(space: Space) -> Callable[[Any], Any]:
    if isinstance(space, BRANCHES):
        return partial(unpacked_one, space)
    return int if isinstance(space, Discrete) else partial(np.array, dtype=space.dtype)
