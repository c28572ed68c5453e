"""The last batch that was made stays open, for the next job that asks for the same.

Many simulators take minutes to make, and some can be made only once in a process. Yet one command may check, train,
score and run the gate.
"""

import atexit
import contextlib
import inspect
from typing import Any

from actserve_evaluation.environments.batched.kinds import adapter_for
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.user_code import running_user_code


def _design(maker: EnvMaker) -> tuple[object, str]:
    """What the batch is made from, as of now: a file may be edited later, or an argument changed in place."""
    return maker.origin(), repr(sorted(maker.arguments.items()))


def _variables(function: object, seen: set[object]) -> list[str]:
    """The reprs of the globals and closure variables that a function reads, directly or through its module's
    functions."""
    if not inspect.isfunction(function) or function in seen:
        return []
    seen.add(function)
    around = inspect.getclosurevars(function)
    found = []
    for value in (*around.nonlocals.values(), *around.globals.values()):
        found.append(repr(value))
        if inspect.isfunction(value) and value.__module__ == function.__module__:
            found += _variables(value, seen)
    return found


class Made:
    def __init__(self, env: Any, maker: EnvMaker) -> None:
        self.env = env
        self.maker = maker
        self._design = _design(maker)
        self.variables: list[str] = []
        """The factory's variables as the last job left them. In a notebook, changing one may change the task."""

    @property
    def can_start_afresh(self) -> bool:
        """Whether a seed resets it fully. If not, it is made again for each job."""
        adapter = adapter_for(self.env)
        return adapter is not None and not adapter.ignores_seeds

    def serves(self, maker: EnvMaker) -> bool:
        """Whether it is the batch that `maker` would make. Any size will do, unless one is asked for."""
        sizes = None, self.maker.envs, getattr(self.env, "unwrapped", self.env).num_envs
        unchanged = _design(maker) == self._design and _variables(maker.origin(), set()) == self.variables
        return unchanged and maker.envs in sizes

    def close(self) -> None:
        with running_user_code(f"the close of {self.maker.id}"):
            if hasattr(self.env, "close"):
                self.env.close()


_idle: list[Made] = []
"""At most one. A batch that is in use is not here."""


def find(maker: EnvMaker) -> Made | None:
    return next((made for made in _idle if made.serves(maker)), None)


def take(maker: EnvMaker) -> Made:
    """The kept one or a new one. Give it back with `keep`, or close it."""
    if find(maker):
        return _idle.pop()
    close()
    return Made(maker.make(), maker)


def keep(made: Made) -> None:
    close()
    made.variables = _variables(made.maker.origin(), set())
    _idle.append(made)
    # Register last, so that this runs before any exit handler of the simulator's own.
    atexit.unregister(_close_quietly)
    atexit.register(_close_quietly)


def make_room_for(maker: EnvMaker) -> None:
    """Two batches may not fit in memory, or in one process. An ordinary environment leaves the kept one alone."""
    if maker.takes_envs() or any(made.maker.id == maker.id for made in _idle):
        close()


def close() -> None:
    while _idle:
        _idle.pop().close()


def _close_quietly() -> None:
    with contextlib.suppress(Exception):
        close()
