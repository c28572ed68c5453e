"""Opens the files of Stable-Baselines3, which are pickles: the caller has checked that the user trusts them."""

import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy

from actserve_policy.errors import InvalidInput
from actserve_trainer.importing.conversion import explaining

SUPPORTED = "A2C, PPO, MaskablePPO, DQN, SAC and TD3 can be imported"

# A file does not name its algorithm. Its policy's class tells, with a setting where two algorithms share one.
_ALGORITHMS: list[tuple[type, str, type[BaseAlgorithm]]] = [
    (RecurrentActorCriticPolicy, "n_epochs", RecurrentPPO),
    (MaskableActorCriticPolicy, "n_epochs", MaskablePPO),
    (ActorCriticPolicy, "n_epochs", PPO),
    (ActorCriticPolicy, "vf_coef", A2C),
    (DQNPolicy, "exploration_rate", DQN),
    (SACPolicy, "target_entropy", SAC),
    (TD3Policy, "policy_delay", TD3),
]
# What only training needs. Schedules are pickled functions, which another version of Python may not load.
_UNUSED: dict[str, Any] = {
    "learning_rate": 0.0,
    "lr_schedule": None,
    "exploration_schedule": None,
    "clip_range": 0.0,
    "clip_range_vf": None,
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
}


def load_model(path: Path) -> BaseAlgorithm:
    if str(Path.cwd()) not in sys.path:  # a model may name classes of the user's own
        sys.path.append(str(Path.cwd()))
    problem = f"{path} is damaged, cut short, or no Stable-Baselines3 model that loads here"
    with explaining(problem), warnings.catch_warnings(action="ignore"):
        # The library carries on without what it cannot unpickle, and would build the network with other activations.
        warnings.filterwarnings("error", "Could not deserialize object policy_")
        data = load_from_zip_file(path, custom_objects=_UNUSED, device="cpu")[0]
        if not data or "policy_class" not in data:
            raise ValueError("it holds no policy")
        for policy, setting, algorithm in _ALGORITHMS:
            if issubclass(data["policy_class"], policy) and setting in data:
                return algorithm.load(path, custom_objects=_UNUSED, device="cpu")
    raise InvalidInput(f"{path} holds a {data['policy_class'].__name__} of another algorithm; {SUPPORTED}")


def load_statistics(path: Path) -> Any:
    with explaining(f"{path} is not a file that VecNormalize.save wrote"), path.open("rb") as file:
        return pickle.load(file)
