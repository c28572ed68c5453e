"""A shop that orders stock each morning for a week. Sales earn money, and what is left overnight costs some."""

from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

SHELF = 30
ORDERS = np.array([0, 10, 20])
MEAN_DEMAND = [4, 4, 4, 6, 12, 18, 2]  # Monday to Sunday


class Shop(gymnasium.Env):
    metadata: ClassVar = {"action_names": ["Nothing", "Ten", "Twenty"]}

    def __init__(self, price=3.0):
        self.price = price
        self.observation_space = spaces.Dict({"stock": spaces.Box(0, SHELF, (1,)), "day": spaces.Discrete(7)})
        self.action_space = spaces.Discrete(len(ORDERS))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)  # all chance comes from self.np_random, so that a seed fixes the episode
        self.stock = int(self.np_random.integers(10))
        self.day = 0
        return self._observation(), {}

    def action_masks(self):
        """An order must fit on the shelf."""
        return self.stock + ORDERS <= SHELF

    def step(self, action):
        self.stock += ORDERS[action]
        demand = self.np_random.poisson(MEAN_DEMAND[self.day])
        sold = min(self.stock, demand)
        self.stock -= sold
        self.day = (self.day + 1) % 7
        reward = self.price * sold - ORDERS[action] - 0.2 * self.stock
        return self._observation(), float(reward), self.day == 0, False, {"fill_rate": sold / demand if demand else 1}

    def _observation(self):
        return {"stock": np.array([self.stock], np.float32), "day": self.day}


def top_up(observation, mask):
    """A rule to measure the policy against: order ten whenever fewer than ten are left."""
    return int(observation["stock"][0] < 10)
