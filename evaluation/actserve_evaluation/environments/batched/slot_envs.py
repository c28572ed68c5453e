"""Queries the gymnasium environments inside a SyncVectorEnv, an AsyncVectorEnv or a Stable-Baselines3 VecEnv."""

from collections.abc import Callable, Sequence
from typing import Any

_STATISTICS = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward"}


class SlotEnvs:
    def __init__(self, call: Callable[..., Sequence[Any]]) -> None:
        """`call(name, *arguments)` calls a method of each. A missing one would end a worker process, so ask first."""
        self._call = call
        self._has_masks = self._has("action_masks")

    def step_limit(self) -> int | None:
        if not all(self._call("has_wrapper_attr", "_max_episode_steps")):
            return None
        return int(max(self._call("get_wrapper_attr", "_max_episode_steps")))

    def normalizer(self) -> str | None:
        return next((wrapper for attribute, wrapper in _STATISTICS.items() if self._has(attribute)), None)

    def masks(self) -> list[Any] | None:
        return list(self._call("action_masks")) if self._has_masks else None

    def _has(self, attribute: str) -> bool:
        return any(self._call("has_wrapper_attr", attribute))
