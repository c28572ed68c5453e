"""A task whose action has discrete and continuous parts, and whose best action is known.

actserve train ppo examples/workshop.py:Workshop --steps 30000
actserve eval workshop-ppo --models models --env examples/workshop.py:Workshop --baseline examples/workshop.py:best
"""

import gymnasium
import numpy as np
from gymnasium import spaces

JOBS = 5


def best(observation, mask):
    """The finest tool that is free, coolant for hard pieces, and a slower feed for thick ones."""
    hardness, thickness = observation
    finest = np.flatnonzero(mask[-3:])[-1]
    return {"cut": ([1.5 - thickness], int(hardness > 0.5)), "tool": finest}


class Workshop(gymnasium.Env):
    """Each step cuts one piece, and earns at most 3. One of the three tools is always away for sharpening."""

    observation_space = spaces.Box(0, 1, (2,))
    action_space = spaces.Dict(
        {
            "cut": spaces.Tuple((spaces.Box(0, 2, (1,)), spaces.Discrete(2))),  # the feed, and whether to cool
            "tool": spaces.Discrete(3),
        }
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.done = 0
        return self._next_piece()

    def step(self, action):
        feed, coolant = action["cut"]
        if not self.free[action["tool"]]:
            raise ValueError(f"tool {action['tool']} is away")
        wanted = best(self.piece, self.free)
        wanted_feed, wanted_coolant = wanted["cut"]
        reward = 1 - abs(feed[0] - wanted_feed[0]) + (coolant == wanted_coolant) + (action["tool"] == wanted["tool"])
        self.done += 1
        observation, info = self._next_piece()
        return observation, float(reward), self.done == JOBS, False, info

    def _next_piece(self):
        self.piece = self.np_random.random(2, np.float32)
        self.free = np.arange(3) != self.np_random.integers(3)
        return self.piece, {"action_mask": {"tool": self.free}}
