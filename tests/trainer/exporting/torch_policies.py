"""The kinds of policy whose graphs torch's exporter writes, which takes too long for the default tests."""

import functools

from gymnasium.spaces import MultiDiscrete
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import VecFrameStack

from actserve_trainer import train
from actserve_trainer.importing import import_policy
from tests.trainer.importing.sb3_models import IMAGE, MIXED, SMALL_CNN, UNEVEN, UNIT, MaskedNoise, noise, trained
from tests.trainer.workshops import WORKSHOP

CAMERA = noise(IMAGE, UNEVEN)
BRIEFLY = {"steps": 64, "eval_episodes": 1, "score_episodes": 1, "max_episode_steps": 20}
TRAINED = {
    "frames-and-lstm": ("a2c", "Pendulum-v1", {"memory": "lstm", "frames": 3, "noise_steps": 4}),
    "gru-and-masks": ("ppo", "Taxi-v4", {"memory": "gru"}),
    "workshop": ("ppo", WORKSHOP, {}),
    "sac": ("sac", "Pendulum-v1", {"frames": 2}),
    "sac-workshop": ("sac", WORKSHOP, {}),
    "bandit": ("bandit", "Taxi-v4", {}),
    "camera": ("a2c", CAMERA, {"frames": 2}),
}
STABLE_BASELINES3 = {
    "sb3-camera": (PPO, CAMERA, "CnnPolicy", {"policy_kwargs": SMALL_CNN, "wrap": lambda envs: VecFrameStack(envs, 2)}),
    "sb3-recurrent": (RecurrentPPO, "Pendulum-v1", "MlpLstmPolicy", {"policy_kwargs": {"lstm_hidden_size": 8}}),
    "sb3-dict": (PPO, noise(MIXED, UNEVEN), "MultiInputPolicy", {"normalize": {"norm_obs_keys": ["stock"]}}),
    "sb3-sac": (SAC, "Pendulum-v1", "MlpPolicy", {"normalize": {}}),
    "sb3-td3": (TD3, "Pendulum-v1", "MlpPolicy", {}),
    "sb3-dqn": (DQN, "CartPole-v1", "MlpPolicy", {}),
    "sb3-maskable": (MaskablePPO, functools.partial(MaskedNoise, UNIT, MultiDiscrete([3, 4])), "MlpPolicy", {}),
}


def publish_all(models):
    """Their names."""
    for name, (algorithm, env, settings) in TRAINED.items():
        train(algorithm, env, name=name, models=models, **BRIEFLY | settings)
    for name, (algorithm, env, policy, settings) in STABLE_BASELINES3.items():
        import_policy(trained(algorithm, env, policy, **settings), name=name, models=models)
    return [*TRAINED, *STABLE_BASELINES3]
