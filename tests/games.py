"""Small PettingZoo environments whose answers are known, and exact judges of policies."""

from functools import cache

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

from actserve_policy.description import EnvSpec, Seating
from actserve_policy.spaces import Discrete
from tests.bundles import network_bundle

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


class Parallel(ParallelEnv):
    observations = spaces.Discrete(1, start=1)
    actions = spaces.Discrete(3)

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def _all(self, value):
        return dict.fromkeys(self.agents, value)


class RockPaperScissors(Parallel):
    """One throw. Each sign beats the one before it."""

    possible_agents = ("player_0", "player_1")

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return self._all(1), self._all({})

    def step(self, actions):
        first, second = self.agents
        reward = (0, 1, -1)[(actions[first] - actions[second]) % 3]
        result = self._all(1), {first: reward, second: -reward}, self._all(True), self._all(False), self._all({})
        self.agents = []
        return result


def signs(*shares):
    """A policy for that game, which shows each sign in proportion to its share."""
    logits = np.log(np.maximum([shares], 1e-30))
    env = EnvSpec(id=f"{__file__}:RockPaperScissors", max_episode_steps=10, seating=Seating(self_play=True))
    return network_bundle(Discrete(1, start=1), Discrete(3), hidden=(), weights=[logits], env=env, sample=True)


class Shifts(Parallel):
    """Worker k joins at step k, and leaves after three steps. Each earns 1 for naming the number that it is shown, and
    the mask forbids the next one. The last is cut off by the end of the day."""

    possible_agents = ("worker_0", "worker_1", "worker_2")
    observations = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.time = 0
        self.agents = ["worker_0"]
        return self._show()

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(action != (self.shown[agent] + 1) % 3 for agent, action in actions.items())
        rewards = {agent: int(action == self.shown[agent]) for agent, action in actions.items()}
        self.time += 1
        self.agents += self.possible_agents[self.time : self.time + 1]
        observations, infos = self._show()
        terminations = {agent: self.time - int(agent[-1]) == 3 for agent in self.agents}
        truncations = {agent: self.time == 4 and not terminations[agent] for agent in self.agents}
        self.agents = [agent for agent in self.agents if not (terminations[agent] or truncations[agent])]
        return observations, rewards, terminations, truncations, infos

    def _show(self):
        self.shown = {agent: int(self.rng.integers(3)) for agent in self.agents}
        masks = {agent: np.arange(3) != (number + 1) % 3 for agent, number in self.shown.items()}
        return dict(self.shown), {agent: {"action_mask": mask, "time": self.time} for agent, mask in masks.items()}


def name_it(observation):
    return observation


class Recall(Parallel):
    """Each agent is shown -1 or 1, then nothing, and must steer towards half of what it saw."""

    possible_agents = ("agent_0", "agent_1")
    observations = spaces.Box(-1, 1, (1,))
    actions = spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.cues = dict(zip(self.agents, np.random.default_rng(seed).choice([-1, 1], (2, 1)).astype("f"), strict=True))
        self.is_last = False
        return self.cues, self._all({})

    def step(self, actions):
        assert all(map(self.actions.contains, actions.values()))
        rewards = {agent: -self.is_last * abs(actions[agent] - cue / 2).item() for agent, cue in self.cues.items()}
        result = self._all(np.zeros(1, "f")), rewards, self._all(self.is_last), self._all(False), self._all({})
        self.agents = [] if self.is_last else self.agents
        self.is_last = True
        return result


class TurnBased(AECEnv):
    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.agents = list(self.possible_agents)
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self.agent_selection = self.agents[0]
        self.begin()

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0
        self._clear_rewards()
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        if self.move(agent, action):
            self.terminations = dict.fromkeys(self.agents, True)
        self._accumulate_rewards()


class Nim(TurnBased):
    """Take one or two stones. Whoever takes the last wins, so the best move leaves a multiple of three."""

    possible_agents = ("player_0", "player_1")

    def __init__(self, stones=(7,)):
        self.piles = stones
        self.metadata = {"perfect_information": True}

    def observation_space(self, agent):
        return spaces.Discrete(8)

    def action_space(self, agent):
        return spaces.Discrete(2, start=1)

    def begin(self):
        self.stones = int(self.rng.choice(self.piles))

    def observe(self, agent):
        return self.stones

    def move(self, agent, action):
        self.stones = max(0, self.stones - action)
        if not self.stones:
            self.rewards = {other: 1 if other == agent else -1 for other in self.agents}
        return not self.stones


def best_move(stones):
    return stones % 3 or 1


def take_one(stones):
    return 1


class Messenger(TurnBased):
    """The speaker sees a door and says a word. Both get 1 if the listener then opens that door."""

    possible_agents = ("speaker", "listener")

    def observation_space(self, agent):
        return spaces.Discrete(2 if agent == "speaker" else 3)

    def action_space(self, agent):
        return spaces.Discrete(3 if agent == "speaker" else 2)

    def begin(self):
        self.door = int(self.rng.integers(2))
        self.word = 0

    def observe(self, agent):
        return self.door if agent == "speaker" else self.word

    def move(self, agent, action):
        if agent == "speaker":
            self.word = action
            return False
        self.rewards = dict.fromkeys(self.agents, int(action == self.door))
        return True


def say_the_door_backwards(door):
    return 2 - door


def first_free(observation):
    return observation["action_mask"].argmax()


def lost_games_of_tic_tac_toe(policy, seat):
    """Of all sequences of the other player's moves, how many beat greedy play."""

    def has_won(cells):
        return any(cells.issuperset(line) for line in _LINES)

    @cache
    def lost(own, other, is_its_turn):
        free = set(range(9)) - own - other
        if has_won(other) or has_won(own) or not free:
            return int(has_won(other))
        if not is_its_turn:
            return sum(lost(own, other | {cell}, True) for cell in free)
        board = np.array([[cell in own, cell in other] for cell in range(9)], np.int8).reshape(3, 3, 2)
        mask = np.array([cell in free for cell in range(9)], np.int8)
        return lost(own | {policy.predict({"observation": board, "action_mask": mask}).action}, other, False)

    return lost(frozenset(), frozenset(), seat == 0)
