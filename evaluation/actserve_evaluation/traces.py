"""Episodes as JSON Lines, a step a line, for checking another simulator against."""

from collections.abc import Callable, Iterator
from typing import Any

import pydantic_core

from actserve_evaluation.episodes import Outcome
from actserve_policy.actions import unpacked_one
from actserve_policy.description import PolicyInfo
from actserve_policy.spaces import BRANCHES, plain


class Trace:
    """Writes one policy's episodes in the order of their seeds, in whatever order they end."""

    def __init__(self, write: Callable[[bytes], object], info: PolicyInfo, seeds: range) -> None:
        self._write = write
        self._info = info
        self._next = seeds.start
        self._early: dict[int, bytes] = {}

    def add(self, outcome: Outcome) -> None:
        lines = (line for episode in outcome.episodes for line in self._lines(outcome.seed, episode))
        self._early[outcome.seed] = b"".join(lines)
        while self._next in self._early:
            self._write(self._early.pop(self._next))
            self._next += 1

    def close(self) -> None:
        """Writes the episodes that wait for one which never ended."""
        for seed in sorted(self._early):
            self._write(self._early[seed])

    def _action(self, action: Any) -> Any:
        space = self._info.action_space
        return plain(space, unpacked_one(space, action)) if isinstance(space, BRANCHES) else action

    def _lines(self, seed: int, outcome: Outcome) -> Iterator[bytes]:
        info = self._info
        for i, step in enumerate(outcome.steps):
            last = i == outcome.length - 1
            line = {
                "policy": info.name,
                "version": info.version,
                "seed": seed,
                **({} if outcome.agent is None else {"agent": outcome.agent}),
                "step": i,
                "observation": plain(info.observation_space, step.observation),
                "mask": step.mask.tolist() if info.needs_mask and step.mask is not None else None,
                "action": self._action(step.action),
                "reward": step.reward,
                "terminated": last and not outcome.truncated,
                "truncated": last and outcome.truncated,
            }
            if last:
                seen = outcome.last_observation
                line["last_observation"] = None if seen is None else plain(info.observation_space, seen)
            yield pydantic_core.to_json(line, inf_nan_mode="null") + b"\n"
