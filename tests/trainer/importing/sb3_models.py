"""Small models of Stable-Baselines3, and environments to train them in."""

import copy
import functools

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import ARS, TRPO
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

VECTOR = Box(np.float32([-50, 0, 100]), np.float32([50, 0.1, 300]))
UNIT = Box(-1, 1, (3,))
UNEVEN = Box(np.float32([-1, 0]), np.float32([3, 0.5]))
IMAGE = Box(0, 255, (36, 40, 3), np.uint8)
MIXED = Dict(stock=Box(0, 30, (2,), np.float64), day=Discrete(7), flags=MultiBinary(3), bins=MultiDiscrete([2, 3]))
SMALL_CNN = {"features_extractor_kwargs": {"features_dim": 16}}


class Noise(gymnasium.Env):
    """Random observations and rewards, in any spaces."""

    def __init__(self, observations, actions):
        self.observation_space = copy.deepcopy(observations)
        self.action_space = copy.deepcopy(actions)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), self.np_random.random() < 0.2, False, {}


class MaskedNoise(Noise):
    def action_masks(self):
        return random_masks(self.action_space, 1, self.np_random)[0]


def noise(observations, actions):
    return functools.partial(Noise, observations, actions)


def random_masks(space, count, rng):
    scores = [rng.random((count, n)) for n in np.ravel(space.n if isinstance(space, Discrete) else space.nvec)]
    return np.hstack([part >= np.minimum(part.max(axis=1, keepdims=True), 0.5) for part in scores])


def trained(algorithm, env, policy="MlpPolicy", normalize=None, steps=32, policy_kwargs=None, wrap=None, **settings):
    """A model after a few updates, whose weights are then shaken so that its actions vary."""
    envs = make_vec_env(env, seed=0)
    envs = envs if normalize is None else VecNormalize(envs, **normalize)
    envs = wrap(envs) if wrap else envs
    if issubclass(algorithm, OffPolicyAlgorithm):
        settings |= {"buffer_size": 300, "learning_starts": steps - 4, "batch_size": 8}
    elif algorithm is not ARS:
        settings |= {"n_steps": 16} | ({} if algorithm is A2C else {"batch_size": 16})
        settings |= {} if algorithm in (A2C, TRPO) else {"n_epochs": 1}
    model = algorithm(policy, envs, policy_kwargs={"net_arch": [16], **(policy_kwargs or {})}, seed=0, **settings)
    model.set_logger(Logger(None, []))  # the default one leaves a folder in /tmp
    model.learn(steps)
    with torch.no_grad():
        for weights in model.policy.parameters():
            weights += torch.randn_like(weights) * 0.5 / weights[0].numel() ** 0.5
    return model
