"""The tasks and settings of the samples in networks/. Never edited."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Workshop(gymnasium.Env):
    """Shows random values of its space, and pays a fixed function of the action."""

    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 10 * float(np.sin(np.sum(action))), self.np_random.random() < 0.1, False, {}

    def observe(self):
        bounds = spaces.flatten_space(self.observation_space)
        if isinstance(self.observation_space, spaces.Discrete):
            return int(self.np_random.integers(self.observation_space.n)) + int(self.observation_space.start)
        return spaces.unflatten(self.observation_space, self.np_random.uniform(bounds.low, bounds.high))


def arm():
    actions = spaces.Box(np.float32([2, -1]), np.float32([10, 3]))
    return Workshop(spaces.Box(-3, 50, (3,), np.float64), actions)


def camera():
    observations = spaces.Dict(
        board=spaces.Box(0, 9, (2, 2), np.int8),
        map=spaces.Box(0, 3, (16, 16), np.uint8),
        speed=spaces.Box(0, 9, (1,)),
    )
    return Workshop(observations, spaces.MultiDiscrete([2, 3], start=[0, -1]))


def stack():
    return Workshop(spaces.Box(0, 255, (2, 16, 16, 1), np.uint8), spaces.Discrete(2))


def dial():
    return Workshop(spaces.Discrete(4, start=3), spaces.Box(-2, 7, ()))


SHARED = {"steps": 256, "envs": 2, "hidden": (4,), "max_episode_steps": 7, "concurrency": 8, "keep": "last"}
SHARED |= {"evaluations": 4, "eval_episodes": 2, "score_episodes": 2}
PPO = {"rollout_steps": 16, "epochs": 2, "minibatches": 2}
RUNS = {
    "arm-a2c": ("a2c", arm, SHARED | {"network": "shared", "hidden": (4, 3)}),
    "arm-ppo": ("ppo", arm, SHARED | PPO | {"memory": "lstm", "memory_size": 3, "sequence_steps": 4}),
    "camera": ("ppo", camera, SHARED | PPO | {"memory": "gru", "memory_size": 2, "frames": 2}),
    "stack": ("a2c", stack, SHARED | {"hidden": (1,), "normalize_observations": False, "cell_bits": False}),
    "dial": ("a2c", dial, SHARED | {"returns": "monte-carlo", "standardize_returns": True}),
}
