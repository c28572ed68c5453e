"""Isaac Lab and its kind, such as mjlab: one environment with `num_envs` slots, which resets them itself."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from actserve_evaluation.environments.batched import arrays
from actserve_evaluation.environments.batched.simulator import Shown
from actserve_evaluation.environments.batched.vector_env import VectorEnvSimulator
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import HARMLESS_WRAPPERS
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

_NORMALIZERS = gymnasium.wrappers.NormalizeObservation, gymnasium.wrappers.NormalizeReward


class IsaacLabSimulator(VectorEnvSimulator):
    NAME = "the Isaac Lab kind"

    def __init__(self, env: Any, recipe: EnvRecipe) -> None:
        limits = []
        while type(env) in HARMLESS_WRAPPERS:  # gymnasium.make adds them, and they take a batch for one episode
            if isinstance(env, gymnasium.wrappers.TimeLimit):
                limits.append(env._max_episode_steps)
            env = env.env
        super().__init__(env, recipe)
        if limits:
            self.step_limit = min(*limits, self.own_limit or limits[0], recipe.maker.step_limit or limits[0])

    def reset_for_whole_episodes(self, seed: int) -> Shown:
        shown = self.reset(seed)
        if (lengths := self._attribute("episode_length_buf")) is not None:
            lengths[:] = 0
        return shown

    def _spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        observations = self._attribute("single_observation_space")
        return _as_gymnasium(observations), _as_gymnasium(self._attribute("single_action_space"))

    def _own_limit(self) -> int | None:
        limit = self._attribute("max_episode_length")
        return int(limit) if limit and limit < 2**31 else None

    def _reset_mode(self) -> AutoresetMode:
        resets = getattr(self._attribute("cfg"), "auto_reset", True)  # mjlab's
        return AutoresetMode.SAME_STEP if resets else AutoresetMode.DISABLED

    def _refuse_misfits(self) -> None:
        for layer in self._layers:
            if isinstance(layer, _NORMALIZERS):
                raise self._refuse_normalizer(type(layer).__name__)
        if any(kind.__module__.startswith("mani_skill.") for kind in type(self._layers[-1]).__mro__):
            raise InvalidInput(f"{self.name} never resets a slot: put ManiSkillVectorEnv around it")

    def _reset_slots(self, ended: Array) -> Any:
        example = self._latest.observations[0]
        return self.env.reset(env_ids=arrays.like(example, np.flatnonzero(ended), np.dtype(np.int64)))


def _as_gymnasium(space: Any) -> gymnasium.Space[Any]:
    """mjlab has a Box and a Dict of its own."""
    if isinstance(space, gymnasium.Space):
        return space
    if hasattr(space, "spaces"):
        return gymnasium.spaces.Dict([(name, _as_gymnasium(entry)) for name, entry in space.spaces.items()])
    low, high = (np.broadcast_to(bound, space.shape).astype(space.dtype) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high, dtype=low.dtype.type)
