"""A user's rule as an actor. Whatever it remembers, each episode starts afresh and has that memory to itself."""

import copy
import inspect
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from actserve_evaluation.environments.generators import Generator, reseed, reseed_global_generators
from actserve_evaluation.environments.user_code import find_function, fresh_function, running_user_code
from actserve_evaluation.episodes import Actor, Batch, OneAtATime, row_of
from actserve_evaluation.rule_memory import generators_of, may_remember
from actserve_policy.actions import limits, packed
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array, Box, Leaf, Space, flatten, leaves

_Choose: TypeAlias = Callable[[Any, Array | None], Array]
"""The action for an observation and its mask."""

_OWN_STREAM = 0x9E3779B97F4A7C15
"""Mixed into an episode's seed, so that a rule does not draw the numbers that the environment draws."""

_SLOW_FILE_SECONDS = 0.02
_TRIAL_EPISODES = 16

logger = logging.getLogger(__name__)


def rule_actor(reference: str, observation_space: Space, space: Space) -> Actor:
    """`file.py:name` is a function, or a class whose instances are called. A class gets one for each episode."""
    rule = find_function(reference)
    shares_memory = may_remember(rule)
    start = _SharedMemory(reference, space).start if shares_memory else lambda seed: _start(rule, space, seed)
    by_slot: dict[int, _Choose] = {}

    def act(batch: Batch) -> Array:
        actions = []
        for row, slot in enumerate(batch.slots.tolist()):
            if batch.steps[row] == 0:
                by_slot[slot] = start(int(batch.seeds[row]))
            mask = None if batch.masks is None else batch.masks[row]
            actions.append(by_slot[slot](row_of(observation_space, batch.observations, row), mask))
        return np.array(actions)

    return OneAtATime(act) if shares_memory else act


class _Answer(NamedTuple):
    observation: Any
    mask: Array | None
    action: Array


class _FileRun:
    """A rule from a fresh run of its file."""

    def __init__(self, reference: str) -> None:
        began = time.perf_counter()
        self._rule = fresh_function(reference)
        self._generators = generators_of(self._rule)
        self.seconds = time.perf_counter() - began

    def start(self, space: Space, seed: int) -> _Choose:
        """Reseeds first, or a file that seeds its own generator would give every episode the same draws."""
        reseed_global_generators(seed ^ _OWN_STREAM)
        reseed(self._generators, seed ^ _OWN_STREAM)
        return _start(self._rule, space, seed)


class _SharedMemory:
    """A rule that may keep state in a global or a closure. Its file is run again for each episode.

    That is too slow for a file that loads a model. For such a file, the first episodes are also replayed on one long-
    lived run. If that gives the same actions, it has no state or resets its own, and it plays the remaining episodes.
    """

    def __init__(self, reference: str, space: Space) -> None:
        self._reference = reference
        self._space = space
        first = _FileRun(reference)
        self._long_lived = first if first.seconds > _SLOW_FILE_SECONDS else None
        self._agreed = 0
        self._answers: list[_Answer] = []
        self._seed = 0

    def start(self, seed: int) -> _Choose:
        if self._long_lived and self._answers:
            self._compare_with(self._long_lived)
        if self._long_lived and self._agreed >= _TRIAL_EPISODES:
            return self._long_lived.start(self._space, seed)
        self._seed = seed
        choose = _FileRun(self._reference).start(self._space, seed)

        def choose_and_note(observation: Any, mask: Array | None) -> Array:
            action = choose(*copy.deepcopy((observation, mask)))
            self._answers.append(_Answer(observation, mask, action))
            return action

        return choose_and_note if self._long_lived else choose

    def _compare_with(self, long_lived: _FileRun) -> None:
        choose = long_lived.start(self._space, self._seed)
        if all(np.array_equal(choose(answer.observation, answer.mask), answer.action) for answer in self._answers):
            self._agreed += 1
        else:
            self._long_lived = None
            logger.info("%s remembers earlier episodes, so its file is run anew for each", self._reference)
        self._answers = []


def _start(rule: Callable[..., Any], space: Space, seed: int) -> _Choose:
    """Asks `rule(observation)` for each action, or `rule(observation, mask=...)` if it has that parameter."""
    if isinstance(rule, type):
        rule = _instance_of(rule, seed)
    takes_mask = "mask" in inspect.signature(rule).parameters
    parts = [(path, leaf, *limits(leaf)) for path, leaf in leaves(space, "action")]

    def choose(observation: Any, mask: Array | None) -> Array:
        with running_user_code("the rule"):
            answer = rule(observation, mask=mask) if takes_mask else rule(observation)
        try:
            values = flatten(space, answer)
        except (LookupError, TypeError, ValueError):
            raise InvalidInput(f"the rule gave {brief(answer)}, but the action space is ({space})") from None
        action: Array = packed([_checked(value, *part) for value, part in zip(values, parts, strict=True)])[0]
        return action

    return choose


def _checked(answer: Any, path: str, space: Leaf, low: Array, high: Array) -> Array:
    """One leaf of a rule's answer, as a batch of one."""
    given = np.asarray(answer)
    if given.dtype.kind in "biuf" and given.size == low.size and np.isfinite(given).all():
        action = given.astype(space.dtype).reshape(space.shape)
        exact = space.dtype.kind == "f" or (action == given.reshape(space.shape)).all()
        if exact and ((low <= action) & (action <= high)).all():
            return action[None]
    where = "" if path == "action" else f" as {path}"
    bounds = f", from {brief(space.low)} to {brief(space.high)}" if isinstance(space, Box) else ""
    raise InvalidInput(f"the rule gave {brief(answer)}{where}, which is outside the action space ({space}{bounds})")


def _instance_of(kind: type, seed: int) -> Callable[..., Any]:
    with running_user_code(f"making the rule {kind.__name__}, with no arguments,", InvalidInput):
        rule: Callable[..., Any] = kind()
    if not callable(rule):
        raise InvalidInput(f"the rule {kind.__name__} needs a method __call__(self, observation) that gives the action")
    # With a fixed seed of its own, every instance would draw the same numbers.
    own = [value for value in getattr(rule, "__dict__", {}).values() if isinstance(value, Generator)]
    reseed(own, seed ^ _OWN_STREAM)
    return rule
