"""gymnasium's `VectorEnv` in each of its reset modes. This also covers ale-py and ManiSkill."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from actserve_evaluation.environments.batched import arrays
from actserve_evaluation.environments.batched.simulator import Shown, Simulator, Transition
from actserve_evaluation.environments.batched.slot_envs import SlotEnvs
from actserve_evaluation.environments.bounds import true_slot_action_space
from actserve_evaluation.environments.instance import EnvRecipe, entry_of
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import MASK_ENTRY, Array

_MODES = {
    AutoresetMode.NEXT_STEP: "resets in the next step",
    AutoresetMode.SAME_STEP: "resets in the same step",
    AutoresetMode.DISABLED: "is reset by a mask",
    None: "does not say when it resets, so in the next step unless info has a final observation",
}


class VectorEnvSimulator(Simulator):
    NAME = "gymnasium's VectorEnv"

    def __init__(self, env: Any, recipe: EnvRecipe) -> None:
        self.name = recipe.maker.id
        self._layers = [env]
        while isinstance(self._layers[-1], gymnasium.vector.VectorWrapper | gymnasium.Wrapper):
            self._layers.append(self._layers[-1].env)
        core = self._layers[-1]
        self._slot_envs = SlotEnvs(core.call) if isinstance(core, SyncVectorEnv | AsyncVectorEnv) else None
        super().__init__(core, recipe, *self._spaces(), self._own_limit())
        self.env = env
        if isinstance(env, gymnasium.vector.VectorEnv) and hasattr(env, "single_action_space"):
            self.action_space = true_slot_action_space(env)
        self._mode = self._reset_mode()
        self.kind = f"{self.NAME}, which {_MODES[self._mode]}"
        self.has_reset_steps = self._mode in (AutoresetMode.NEXT_STEP, None)
        self.may_lose_observations = self._mode == AutoresetMode.SAME_STEP
        self._refuse_misfits()

    def _attribute(self, name: str) -> Any:
        """The attribute of the outermost layer that has it, or None."""
        return next((getattr(layer, name) for layer in self._layers if hasattr(layer, name)), None)

    def _spaces(self) -> tuple[gymnasium.Space[Any], gymnasium.Space[Any]]:
        spaces = self._attribute("single_observation_space"), self._attribute("single_action_space")
        if not all(isinstance(space, gymnasium.Space) for space in spaces):
            raise InvalidInput(
                f"{self.name} needs a single_observation_space and a single_action_space, from gymnasium.spaces"
            )
        return spaces

    def _own_limit(self) -> int | None:
        if self._slot_envs:
            return self._slot_envs.step_limit()
        limit = self._attribute("max_episode_steps")
        return limit if isinstance(limit, int) and limit > 0 else None

    def _reset_mode(self) -> AutoresetMode | None:
        if (resets := self._attribute("auto_reset")) is not None:  # ManiSkill's
            if not resets:
                raise InvalidInput(f"{self.name} never resets a slot: make it with auto_reset=True")
            return AutoresetMode.SAME_STEP
        # The attribute comes first, since instances often share their metadata with others of their class.
        mode = self._attribute("autoreset_mode") or (self._attribute("metadata") or {}).get("autoreset_mode")
        return None if mode is None else AutoresetMode(mode)

    def _refuse_misfits(self) -> None:
        for layer in self._layers:
            if isinstance(layer, NormalizeObservation | NormalizeReward):
                raise self._refuse_normalizer(type(layer).__name__)
        if wrapper := self._slot_envs and self._slot_envs.normalizer():
            raise self._refuse_normalizer(wrapper)
        if self._attribute("recv") and self._attribute("batch_size") not in (None, 0, self.size):
            raise InvalidInput(f"{self.name} steps only some of its slots in a call: leave batch_size out")

    def _reset(self, seed: int) -> Shown:
        return self._shown_after_reset(self.env.reset(seed=seed))

    def _shown_after_reset(self, result: Any) -> Shown:
        if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise InvalidInput(
                f"the reset of {self.name} gave {brief(result)}, but (observations, a dict of info) is needed"
            )
        return self._shown(result[0], result[1].get(MASK_ENTRY))

    def _step(self, actions: Any) -> Transition:
        return self._transition(self.env.step(actions))

    def _transition(self, result: Any) -> Transition:
        if not isinstance(result, tuple | list) or len(result) != 5 or not isinstance(result[4], Mapping):
            raise InvalidInput(
                f"the step of {self.name} gave {brief(result)}, but (observations, rewards, terminated, truncated,"
                " info) is needed, where info is a dict"
            )
        observations, rewards, terminated, truncated, info = result
        shown = self._shown(observations, info.get(MASK_ENTRY))
        step = Transition(shown, rewards, terminated, truncated, restarted=False, reached=None, info=info)
        if self._mode == AutoresetMode.NEXT_STEP:
            return step
        if self._mode == AutoresetMode.DISABLED:
            return self._with_ended_slots_reset(step)
        finals = info.get("final_obs", info.get("final_observation"))
        if finals is None:
            return step._replace(restarted=self._mode == AutoresetMode.SAME_STEP)
        return step._replace(restarted=True, reached=self._reached(finals, step))

    def _reached(self, finals: Any, step: Transition) -> Shown | None:
        masks = entry_of(step.info, f"final_info.{MASK_ENTRY}") if self.masked else None
        if isinstance(finals, list) or (isinstance(finals, np.ndarray) and finals.dtype == object):
            slots = np.flatnonzero(arrays.to_numpy(step.truncated) > arrays.to_numpy(step.terminated))
            return self._gathered(finals, slots, masks) if len(slots) else None
        return Shown(self._leaves(finals), self._flat_masks(masks) if self.masked else None)

    def _with_ended_slots_reset(self, step: Transition) -> Transition:
        ended = np.logical_or(arrays.to_numpy(step.terminated), arrays.to_numpy(step.truncated)).ravel()
        if not ended.any():
            return step._replace(restarted=True)
        # The reset may overwrite any of these.
        masks = None if step.shown.masks is None else arrays.to_numpy(step.shown.masks).astype(bool)
        reached = Shown(list(map(arrays.copied, step.shown.observations)), masks)
        rewards, terminated, truncated = map(arrays.copied, (step.rewards, step.terminated, step.truncated))
        shown = self._shown_after_reset(self._reset_slots(ended))
        if masks is not None:  # a reset's info tells only of its own slots
            shown = shown._replace(masks=np.where(ended[:, None], arrays.to_numpy(shown.masks), masks))
        return Transition(shown, rewards, terminated, truncated, restarted=True, reached=reached, info=step.info)

    def _reset_slots(self, ended: Array) -> Any:
        return self.env.reset(options={"reset_mask": ended.copy()})

    def _masks_by_method(self) -> Any:
        if self._slot_envs:
            return self._slot_envs.masks()
        masks = self._attribute("action_masks")
        return masks() if callable(masks) else masks

    def _numbers(self, transition: Transition, key: str) -> Array:
        ended = np.logical_or(arrays.to_numpy(transition.terminated), arrays.to_numpy(transition.truncated)).ravel()
        numbers = self._column(transition.info, key, len(ended))
        if isinstance(final_info := transition.info.get("final_info"), Mapping):
            return np.where(ended, self._column(final_info, key, len(ended)), numbers)
        return numbers

    def _column(self, info: Mapping[str, Any], key: str, rows: int) -> Array:
        """gymnasium says in `_key` which slots have given a `key`."""
        values = entry_of(info, key)
        outer, dot, inner = key.rpartition(".")
        given = info.get(f"_{key}", entry_of(info, f"{outer}{dot}_{inner}"))
        try:
            numbers = np.broadcast_to(arrays.to_numpy(np.nan if values is None else values).astype(float).ravel(), rows)
        except (TypeError, ValueError):
            raise InvalidInput(
                f"the step of {self.name} gave {brief(values)} as {brief(key)} in info, but one number for each slot"
                " is needed"
            ) from None
        return numbers if given is None else np.where(arrays.to_numpy(given), numbers, np.nan)
