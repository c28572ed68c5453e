"""Opens the files of Stable-Baselines3, which are pickles: the caller has checked that the user trusts them."""

import base64
import io
import json
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from actserve_policy.errors import InvalidInput
from actserve_trainer.importing.conversion import explaining
from actserve_trainer.importing.lfs import refuse_lfs_pointer
from actserve_trainer.importing.sb3.algorithms import ALGORITHMS, SUPPORTED

_PICKLED = ":serialized:"
# No other pickle is opened. Schedules, for one, are functions that another version of Python may not load.
_NEEDED = ("policy_class", "policy_kwargs", "observation_space", "action_space", "_last_obs", "_last_original_obs")
# What only training reads, in a form that lets a model be built.
_UNUSED: dict[str, Any] = {
    "learning_rate": 0.0,
    "clip_range": 0.0,
    "delta_std": 0.0,
    "target_entropy": 0.0,
    "train_freq": 1,
    "n_envs": 1,
    "buffer_size": 1,
    "optimize_memory_usage": False,
    "replay_buffer_kwargs": {},
    "rollout_buffer_kwargs": {},
    "seed": None,
    "verbose": 0,
}


class _NewGenerator(np.random.Generator):
    """Stands for a space's random generator, which numpy 2 cannot always read from an older numpy's pickle.

    It must work: a CNN finds its size by drawing an observation.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(np.random.PCG64(0))

    def __setstate__(self, state: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """gymnasium's spaces read the state that gym's saved, so gym need not be installed."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("numpy.random", "gym.utils.seeding")):
            return _NewGenerator
        return super().find_class("gymnasium.spaces" if module.startswith("gym.spaces") else module, name)


def load_model(path: Path) -> BaseAlgorithm:
    problem = f"{path} is damaged, cut short, or no Stable-Baselines3 model that loads here"
    with explaining(problem), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(path) as archive:
            saved = json.loads(archive.read("data"))
        objects = {}
        for key, value in saved.items():
            if isinstance(value, dict) and _PICKLED in value:
                with explaining(f"{problem}: its {key} cannot be read"):
                    data = base64.b64decode(value[_PICKLED])
                    objects[key] = _Unpickler(io.BytesIO(data)).load() if key in _NEEDED else None
        policy = objects.get("policy_class")
        if policy is None:
            raise ValueError("it holds no policy")
        for algorithm in ALGORITHMS:
            if issubclass(policy, algorithm.policy) and algorithm.setting in saved:
                return algorithm.model.load(path, custom_objects=objects | _UNUSED, device="cpu")
    raise InvalidInput(f"{path} holds a {policy.__name__} of another algorithm; {SUPPORTED}")


def load_statistics(path: Path) -> Any:
    refuse_lfs_pointer(path)
    problem = f"{path} is not a file that VecNormalize.save wrote"
    with explaining(problem), warnings.catch_warnings(action="ignore"), path.open("rb") as file:
        return _Unpickler(file).load()
