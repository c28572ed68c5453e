"""A task of mjlab, on a GPU if there is one: `actserve train ppo robot.py:make --critic-only critic`."""

import mjlab.tasks  # noqa: F401  (registers the tasks)
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks.registry import load_env_cfg


def make(num_envs=1024, task="Mjlab-Cartpole-Balance"):
    cfg = load_env_cfg(task)
    cfg.scene.num_envs = num_envs
    return ManagerBasedRlEnv(cfg, device="cuda:0" if torch.cuda.is_available() else "cpu")
