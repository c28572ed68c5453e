"""rsl_rl's PPO, with the settings of its example configuration, on a simulator that resets itself."""

import contextlib
import io

import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class Simulator(VecEnv):
    """Around `reset()` and `step(actions)`, which give tensors as Isaac Lab's do."""

    device = "cpu"
    max_episode_length = 1000

    def __init__(self, env):
        self.env = env
        self.cfg = {}
        self.num_envs = env.num_envs
        self.num_actions = env.single_action_space.shape[0]
        self.episode_length_buf = torch.zeros(env.num_envs, dtype=torch.long)
        self.observations, _ = env.reset()

    def get_observations(self):
        return TensorDict(self.observations, [self.num_envs])

    def step(self, actions):
        self.observations, rewards, terminated, truncated, _ = self.env.step(actions)
        return self.get_observations(), rewards, terminated | truncated, {"time_outs": truncated & ~terminated}


class ResettingPool:
    """EnvPool as rsl_rl needs it: a new episode begins in the step that ends one. Actions are clipped, as ours are."""

    def __init__(self, pool):
        self.pool = pool
        self.num_envs = len(pool)
        self.single_action_space = pool.single_action_space

    def reset(self):
        observations, info = self.pool.reset()
        return {"policy": torch.from_numpy(observations).float()}, info

    def step(self, actions):
        space = self.single_action_space
        observations, *results, info = self.pool.step(np.clip(actions.numpy(), space.low, space.high))
        _, terminated, truncated = results
        ended = np.flatnonzero(terminated | truncated).astype(np.int32)
        if len(ended):
            starts, restarted = self.pool.reset(ended)
            observations[restarted["env_id"]] = starts
        return {"policy": torch.from_numpy(observations).float()}, *map(torch.from_numpy, results), info


class RslRl:
    """The algorithm's own defaults are those of the example: 5 epochs of 4 minibatches, and a rate that follows the KL.

    The example does not normalise observations, as its simulator scales them. MuJoCo's tasks need that turned on.
    """

    def __init__(self, env, hidden, seed):
        torch.manual_seed(seed)
        model = {"class_name": "MLPModel", "hidden_dims": hidden, "activation": "elu", "obs_normalization": True}
        configuration = {
            "num_steps_per_env": 24,
            "save_interval": 50,
            "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
            "algorithm": {"class_name": "PPO"},
            "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
            "critic": model,
        }
        with contextlib.redirect_stdout(io.StringIO()):  # it prints its networks
            self.runner = OnPolicyRunner(Simulator(env), configuration)
        self.rollout = 24 * env.num_envs
        self.steps = 0

    def update(self):
        self.runner.learn(1)
        self.steps += self.rollout

    @torch.inference_mode()
    def act(self, observations):
        inputs = TensorDict({"policy": torch.from_numpy(observations).float()}, [len(observations)])
        return self.runner.get_inference_policy()(inputs).numpy()
