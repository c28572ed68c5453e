"""Stable-Baselines3's `VecEnv`: four values a step, an `info` for each slot, and resets in the same step."""

from typing import Any

import numpy as np

from actserve_evaluation.environments.batched.simulator import Shown, Simulator, Transition
from actserve_evaluation.environments.batched.slot_envs import SlotEnvs
from actserve_evaluation.environments.bounds import true_action_space
from actserve_evaluation.environments.instance import EnvRecipe, entry_of
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import MASK_ENTRY, Array

_FINAL = "terminal_observation"


class VecEnvSimulator(Simulator):
    kind = "Stable-Baselines3's VecEnv, which resets in the same step"
    may_lose_observations = True

    def __init__(self, env: Any, recipe: EnvRecipe) -> None:
        layers = [env]
        while "venv" in vars(layers[-1]):
            layers.append(layers[-1].venv)
        self._core = layers[-1]
        of_gymnasium = type(self._core).__name__ in ("DummyVecEnv", "SubprocVecEnv")
        self._slot_envs = SlotEnvs(env.env_method) if of_gymnasium else None
        own_limit = self._slot_envs.step_limit() if self._slot_envs else None
        super().__init__(env, recipe, env.observation_space, env.action_space, own_limit)
        if type(self._core).__name__ == "DummyVecEnv" and env.action_space == self._core.action_space:
            self.action_space = true_action_space(self._core.envs[0])
        if any("ret_rms" in vars(layer) for layer in layers):
            raise self._refuse_normalizer("VecNormalize")
        if wrapper := self._slot_envs and self._slot_envs.normalizer():
            raise self._refuse_normalizer(wrapper)

    def _reset(self, seed: int) -> Shown:
        self.env.seed(seed)
        observations = self.env.reset()
        return self._shown(observations, self._masks_in(getattr(self._core, "reset_infos", ())))

    def _step(self, actions: Any) -> Transition:
        observations, rewards, ended, infos = self.env.step(actions)
        ended = np.asarray(ended, bool)
        truncated = np.zeros(self.size, bool)
        for slot in np.flatnonzero(ended).tolist():
            truncated[slot] = infos[slot].get("TimeLimit.truncated", False)
        masks = None
        if self.masked:
            masks = self._masks_in([self._core.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)])
        slots = np.flatnonzero(truncated)
        reached = None
        if len(slots) and all(_FINAL in infos[slot] for slot in slots):
            reached = self._gathered([info.get(_FINAL) for info in infos], slots, self._masks_in(infos))
        return Transition(
            shown=self._shown(observations, masks),
            rewards=rewards,
            terminated=ended & ~truncated,
            truncated=truncated,
            restarted=True,
            reached=reached,
            info=infos,
        )

    def _masks_in(self, infos: Any) -> list[Any] | None:
        masks = [info.get(MASK_ENTRY) for info in infos]
        return masks if any(mask is not None for mask in masks) else None

    def _masks_by_method(self) -> Any:
        return self._slot_envs.masks() if self._slot_envs else None

    def _numbers(self, transition: Transition, key: str) -> Array:
        values = [entry_of(info, key) for info in transition.info]
        try:
            return np.array([np.nan if value is None else np.asarray(value, float).item() for value in values])
        except (TypeError, ValueError):
            raise InvalidInput(
                f"the step of {self.name} gave {brief(values)} as {brief(key)} in info, but one number for each slot"
                " is needed"
            ) from None
