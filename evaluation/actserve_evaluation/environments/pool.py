"""The one pool of instances under training, scoring and the gate. They are in this process, or in worker processes."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from actserve_evaluation.environments.hosts import Call, Host
from actserve_evaluation.environments.instance import EnvRecipe

if TYPE_CHECKING:
    from actserve_evaluation.environments.workers import Workers

MAX_INSTANCES = 8192
DEFAULT_TIMEOUT = 30.0


class Stopped(Exception):
    """The pool's owner asked for a stop. Open episodes are left at no known step."""


@dataclass(frozen=True)
class PoolLayout:
    """Where instances run, and how many. `checking.check` finds the one that is right for an environment."""

    workers: int = 0
    """The most worker processes. 0 keeps every instance in this process."""
    limit: int = MAX_INSTANCES
    """The most instances that may be open at once."""
    width: int = 1
    """How many episodes are worth playing side by side."""
    timeout: float = DEFAULT_TIMEOUT
    """Seconds after which a worker that has not answered counts as hung."""
    helpers: int = 0
    """Used if `workers` is 0: worker processes that share the slots equally with this process."""


class Pool:
    """Numbered slots with an instance each, opened when first used. Nothing resets by itself: an ended episode stays
    as it is until its slot gets a reset with a seed. After `close`, the pool can be used again.
    """

    in_waves = False
    """Whether episodes can only begin together, once all earlier ones have ended."""

    def __init__(self, recipe: EnvRecipe, layout: PoolLayout) -> None:
        self.recipe = recipe
        self.layout = layout
        self.should_stop: Callable[[], bool] = lambda: False
        self.held = 0
        """How many slots, from 0, hold training episodes that go on after an evaluation."""
        self.disturbed = False
        """Whether those episodes were overwritten or closed. The trainer clears this once it has replayed them."""
        self._folder = Path.cwd()
        self._instances: Host | Workers = Host(recipe)
        if layout.workers or layout.helpers:
            from actserve_evaluation.environments import workers

            count = layout.workers or layout.helpers + 1
            here = None if layout.workers else Host(recipe)
            self._instances = workers.Workers(recipe, count, layout.timeout, self.stop_if_asked, here)

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Makes the calls, at the same time where they are in different workers, and gives their results in order."""
        self.stop_if_asked()
        return self._instances.run(calls)

    def call(self, slot: int, function: Callable[..., Any], argument: Any = None) -> Any:
        return self.run([(slot, function, argument)])[0]

    def free_slots(self, width: int) -> range:
        """Up to `width` slots to play whole episodes in. It borrows training's if the limit leaves too few others."""
        limit = self.layout.limit
        if limit - self.held >= min(width, self.held):
            return range(self.held, min(self.held + width, limit))
        self.disturbed = True
        return range(min(width, limit))

    def stop_if_asked(self) -> None:
        if self.should_stop():
            raise Stopped

    def close(self) -> None:
        self.disturbed = True
        try:
            self._instances.close()
        finally:
            with contextlib.suppress(OSError):
                os.chdir(self._folder)  # an instance in this process may have moved it

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with contextlib.suppress(Exception) if kind else contextlib.nullcontext():  # the first failure is the cause
            self.close()
