"""OpenSpiel's turn-based games in PettingZoo's form: `actserve train ppo spiel.py:leduc --self-play`."""

import random

import numpy as np
import pyspiel
from gymnasium import spaces
from pettingzoo import AECEnv


class Spiel(AECEnv):
    """An agent sees all that it has learnt so far in a game with hidden cards, and otherwise the board."""

    def __init__(self, name):
        self.game = pyspiel.load_game(name)
        self.hides = self.game.get_type().information == pyspiel.GameType.Information.IMPERFECT_INFORMATION
        self.metadata = {"name": name, "perfect_information": not self.hides}
        self.possible_agents = [f"player_{number}" for number in range(self.game.num_players())]
        size = self.game.information_state_tensor_size() if self.hides else self.game.observation_tensor_size()
        self.observations = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.actions = spaces.Discrete(self.game.num_distinct_actions())

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.rng = random.Random(seed)
        self.position = self.game.new_initial_state()
        self.agents = self.possible_agents.copy()
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}
        self._deal_and_select()

    def observe(self, agent):
        tensor = self.position.information_state_tensor if self.hides else self.position.observation_tensor
        return np.array(tensor(self.possible_agents.index(agent)), np.float32)

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self._was_dead_step(action)
            return
        self.position.apply_action(action)
        self._deal_and_select()

    def _deal_and_select(self):
        position = self.position
        while position.is_chance_node():
            outcomes, probabilities = zip(*position.chance_outcomes(), strict=True)
            position.apply_action(self.rng.choices(outcomes, probabilities)[0])
        if position.is_terminal():
            self.rewards = dict(zip(self.agents, position.returns(), strict=True))
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        else:
            self.agent_selection = self.possible_agents[position.current_player()]
            self.infos[self.agent_selection] = {"action_mask": np.array(position.legal_actions_mask(), bool)}


def kuhn():
    return Spiel("kuhn_poker")


def leduc():
    return Spiel("leduc_poker")
