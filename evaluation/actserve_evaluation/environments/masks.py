"""The one rule for action masks: where an environment keeps them, and what they must look like."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

from actserve_evaluation.environments.making import Env
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.masks import flat_mask
from actserve_policy.spaces import MASK_ENTRY, Array, Space, choices

_IGNORE = "or ignore masks by `masks=False`"


class MaskReader:
    """Reads one environment's mask from `info["action_mask"]`, `action_masks` or the observation's `action_mask`."""

    def __init__(self, name: str, env: Env | None, space: Space) -> None:
        self._name = name
        self._env = env
        self._space = space
        counts = choices(space)[0]
        self._size = sum(counts)
        self._parts = list(pairwise(accumulate(counts, initial=0)))
        self._in_attribute = False
        self.present: bool | None = None
        """Whether the environment has masks. Its first reset decides, and then every state must agree."""

    def __call__(self, observation: Any, info: Mapping[str, Any], method: str, last: bool = False) -> Array | None:
        """A new flat array, true where an action is allowed. After the `last` step, no action need be offered."""
        if self.present is None:  # only now, as reset may be what sets the attribute
            self._in_attribute = self._env is not None and self._env.has_wrapper_attr("action_masks")
        mask = info.get(MASK_ENTRY)
        if mask is None and self._in_attribute and self._env is not None:
            mask = self._env.get_wrapper_attr("action_masks")
            mask = mask() if callable(mask) else mask
        if mask is None and isinstance(observation, dict):
            mask = observation.get(MASK_ENTRY)
        if self.present is None:
            self.present = mask is not None
        if mask is None and not self.present:
            return None
        if last:
            offered = None if mask is None or not self.present else self._as_booleans(mask)
            return None if offered is None or not self._allows_something(offered) else offered
        if mask is None or not self.present:
            first, now = ("an action mask", "none") if self.present else ("no action mask", "one")
            raise InvalidInput(
                f"{self._name} gave {first} on its first reset, but {now} from a later {method}:"
                f" give one in every state, {_IGNORE}"
            )
        allowed = self._as_booleans(mask)
        if allowed is None:
            raise InvalidInput(
                f"{self._name} gave the action mask {brief(mask)} in {method}, but its action space ({self._space})"
                f" takes {self._size} values, each 1 or true for an allowed action and 0 or false for another:"
                f" give it in that form, {_IGNORE}"
            )
        if not self._allows_something(allowed):
            raise InvalidInput(
                f"{self._name} gave a mask that allows no action in {method}, though the episode goes on:"
                " 1 or true marks an allowed action"
            )
        return allowed

    def _as_booleans(self, mask: Any) -> Array | None:
        try:
            given = flat_mask(self._space, mask, (), "the mask").ravel()
        except InvalidInput:
            return None
        if given.size != self._size:
            return None
        return given.astype(bool) if given.dtype.kind == "b" or {*given.tolist()} <= {0, 1} else None

    def _allows_something(self, allowed: Array) -> bool:
        flags = allowed.tobytes()
        return all(flags.find(1, start, stop) >= 0 for start, stop in self._parts)
