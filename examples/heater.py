"""A room whose heat loss is hidden, and the PI controller that holds its temperature.

actserve train bc examples/heater.py:Heater --teacher examples/heater.py:PI --memory gru
"""

import gymnasium
import numpy as np

STEPS = 60
POWER = 3


class Heater(gymnasium.Env):
    """It shows how far too cold the room is, and the share of the episode that has passed. Each step costs that gap."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-POWER, POWER, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.loss = self.np_random.uniform(-2, 2)
        self.gap = 0.0
        self.steps = 0
        return self.observation(), {}

    def step(self, action):
        self.gap = 0.96 * self.gap + 0.2 * (self.loss - float(action[0]))
        self.steps += 1
        return self.observation(), -abs(self.gap), False, self.steps == STEPS, {}

    def observation(self):
        return np.array([self.gap, self.steps / STEPS], np.float32)


class PI:
    """Each episode gets an instance of its own."""

    def __init__(self):
        self.summed_gaps = 0.0

    def __call__(self, observation):
        gap = observation[0]
        self.summed_gaps += gap
        return np.clip([2 * gap + 0.6 * self.summed_gaps], -POWER, POWER)
