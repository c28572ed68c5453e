"""A task seen as 84 x 84 pixels: move a paddle under a falling ball. The best policy always catches it, and scores 1.

actserve train ppo examples/catch.py:Catch --steps 100000
"""

import gymnasium
import numpy as np

CELLS = 12
CELL = 7


class Catch(gymnasium.Env):
    metadata = {"action_names": ["Left", "Stay", "Right"]}  # noqa: RUF012
    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * CELL, CELLS * CELL, 1), np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row = 0
        self.column, self.paddle = self.np_random.integers(CELLS, size=2).tolist()
        return self.picture(), {}

    def step(self, action):
        self.row += 1
        self.paddle = min(max(self.paddle + action - 1, 0), CELLS - 1)
        landed = self.row == CELLS - 1
        return self.picture(), float(landed and self.paddle == self.column), landed, False, {}

    def picture(self):
        cells = np.zeros((CELLS, CELLS, 1), np.uint8)
        cells[-1, self.paddle] = 160
        cells[self.row, self.column] = 255
        return cells.repeat(CELL, 0).repeat(CELL, 1)
