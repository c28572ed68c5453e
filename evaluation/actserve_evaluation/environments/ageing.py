"""Finds an environment whose task changes as an instance is used, as with a curriculum.

A few short episodes would not show the change. But the counter behind it survives `reset`, and can be found at once.
Many counters only feed a log, so one is reported only if episodes change when it is set far ahead.
"""

import contextlib
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from actserve_evaluation.environments.instance import EnvFailed, Instance, TimeStep
from actserve_evaluation.environments.making import Env, layers
from actserve_evaluation.environments.pool import Pool
from actserve_evaluation.environments.recordings import Recording, digest, unhindered_seconds
from actserve_evaluation.environments.user_code import is_library
from actserve_policy.spaces import Array, Space

_MOST_OBJECTS = 1000
_MOST_ITEMS = 200
_NOT_SEARCHED = gymnasium.Space, ModuleType, FunctionType, type, str, bytes

# The episodes are replayed until one of these limits is reached. Only then are counters set ahead.
_MOST_PLAYS = 300
_MOST_SECONDS = 0.25

_LATER_COUNTS = 60_000, 1_536_000_000
"""Multiples of many powers of 2 and 10, so that passing one also triggers whatever runs every N steps."""


class _Variable(NamedTuple):
    """An attribute of an object, or an item of a dict or a list."""

    path: str
    holder: Any
    key: Any

    def get(self) -> Any:
        return self.holder[self.key] if isinstance(self.holder, dict | list) else getattr(self.holder, self.key)

    def add(self, amount: Array) -> None:
        old = self.get()
        new = (old + amount).astype(old.dtype) if isinstance(old, np.ndarray) else type(old)(old + amount)
        if isinstance(self.holder, dict | list):
            self.holder[self.key] = new
        else:
            setattr(self.holder, self.key, new)


def ageing_variables(pool: Pool, slot: int, space: Space, episodes: Sequence[Recording]) -> tuple[str, ...]:
    """The variables that keep growing across resets, if that eventually changes these episodes. Otherwise nothing."""

    def play() -> list[bytes]:
        return [result for episode in episodes for result in _results(pool, slot, space, episode)]

    def has_changed() -> bool:
        """It must differ twice in a row, so that one rare accident does not count."""
        return play() != expected and play() != expected

    growth = _growth(pool, slot, space, episodes[0])
    if not growth:
        return ()
    expected = play()
    deadline = unhindered_seconds() + _MOST_SECONDS
    for _ in range(_MOST_PLAYS):
        if has_changed():
            return tuple(growth)
        if unhindered_seconds() > deadline:
            break
    for count in _LATER_COUNTS:
        jumps: dict[str, Array] = pool.call(slot, _advance, (growth, count))
        try:
            if jumps and play() and has_changed():  # the first play triggers whatever the new count makes due
                return tuple(jumps)
        except EnvFailed:
            break  # that proves nothing: the counter may index a buffer, which real use would have grown
        finally:
            pool.call(slot, _shift, {path: -jump for path, jump in jumps.items()})
    return ()


def _growth(pool: Pool, slot: int, space: Space, episode: Recording) -> dict[str, Array]:
    """How much each variable changes with a play of the episode, for those that change in two plays running."""
    pool.call(slot, Instance.reset, episode.seed)
    before: dict[str, Array] = pool.call(slot, _readings)
    growth = before
    for _ in range(2):  # the first time, what an earlier episode left behind changes as well
        _results(pool, slot, space, episode)
        pool.call(slot, Instance.reset, episode.seed)
        after = pool.call(slot, _readings)
        comparable = [path for path in growth if path in after and after[path].shape == before[path].shape]
        growth = {path: after[path] - before[path] for path in comparable if (after[path] != before[path]).any()}
        if not growth:
            break
        before = after
    return growth


def _results(pool: Pool, slot: int, space: Space, episode: Recording) -> list[bytes]:
    step: TimeStep = pool.call(slot, Instance.reset, episode.seed)
    results = [digest(space, step)]
    for action in episode.actions:
        if step.ended:
            break
        step = pool.call(slot, Instance.step, action)
        results.append(digest(space, step))
    return results


def _readings(instance: Instance, _: None) -> dict[str, Array]:
    """By path, each finite number or small array, and the length of each collection."""
    readings = {}
    for variable in _variables(instance.env):
        value = variable.get()
        if _is_number(value) and np.isfinite(value).all():
            readings[variable.path] = np.array(value, np.float64)
        elif isinstance(value, list | deque | dict | set):
            readings[variable.path] = np.array(len(value))
    return readings


def _advance(instance: Instance, order: tuple[dict[str, Array], int]) -> dict[str, Array]:
    """Sets rising integers to just below `count`, and other numbers to where `count` more plays would take them."""
    growth, count = order
    jumps = {}
    for variable in _variables(instance.env):
        if variable.path in growth and _is_number(variable.get()):
            value = np.asarray(variable.get())
            step = growth[variable.path]
            if value.dtype.kind == "f":
                jumps[variable.path] = step * count
            else:
                jump = np.where(step > 0, count - 1 - value.astype(np.int64), step * count)
                jumps[variable.path] = jump.astype(np.int64)
    return _shift(instance, jumps)


def _shift(instance: Instance, jumps: dict[str, Array]) -> dict[str, Array]:
    """Adds the jumps to their variables. Returns those that could be added."""
    made = {}
    for variable in _variables(instance.env):
        if variable.path in jumps and _is_number(variable.get()):
            with contextlib.suppress(AttributeError, ValueError), np.errstate(all="ignore"):  # frozen, or resized
                variable.add(jumps[variable.path])
                made[variable.path] = jumps[variable.path]
    return made


def _is_number(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf" and value.size <= _MOST_ITEMS
    return type(value) is float or isinstance(value, np.number) or (type(value) is int and abs(value) < 2**53)


def _variables(env: Env) -> Iterator[_Variable]:
    """The variables reachable from the environment, its wrappers, and the user's classes and modules behind them."""
    # gymnasium's own wrappers count episodes only to record them.
    own = [layer for layer in reversed(layers(env)) if not type(layer).__module__.startswith("gymnasium.")]
    waiting: deque[tuple[str, Any]] = deque((type(layer).__name__, layer) for layer in own)
    for kind in {kind: None for layer in own for kind in type(layer).__mro__}:
        module = sys.modules.get(kind.__module__)
        file = getattr(module, "__file__", None)
        if file and not is_library(kind.__module__, Path(file)):
            waiting += [(kind.__name__, kind), (Path(file).stem, module)]
    seen = {id(layer) for layer in layers(env)} - {id(layer) for layer in own}
    while waiting and len(seen) < _MOST_OBJECTS:
        path, holder = waiting.popleft()
        if id(holder) in seen:
            continue
        seen.add(id(holder))
        for key, value in list(itertools.islice(_items(holder), _MOST_ITEMS)):
            variable = _Variable(f"{path}.{key}", holder, key)
            yield variable
            if isinstance(value, dict | list) or (hasattr(value, "__dict__") and not isinstance(value, _NOT_SEARCHED)):
                waiting.append((variable.path, value))


def _items(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, list):
        return enumerate(holder[:8])
    if isinstance(holder, dict):
        return iter(holder.items())
    return ((name, value) for name, value in vars(holder).items() if not name.startswith("__"))
