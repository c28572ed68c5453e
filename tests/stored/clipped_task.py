"""The task and the settings of the sample in clipped/. Never edited."""

import gymnasium
import numpy as np
from gymnasium import wrappers

SETTINGS = {"steps": 256, "envs": 2, "rollout_steps": 16, "hidden": (4,), "max_episode_steps": 7, "keep": "last"}
SETTINGS |= {"evaluations": 4, "eval_episodes": 2, "score_episodes": 2, "initial_std": 3.0}
SETTINGS |= {"learning_rate": 1e-9, "normalize_observations": False}  # so that the policy stays as it is


def make():
    """Its actions are from -1 to 5, but it says that they have no bounds."""
    env = wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(5))
    return wrappers.RecordEpisodeStatistics(wrappers.ClipAction(env))
