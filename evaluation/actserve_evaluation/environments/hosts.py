"""The instances that one process holds, by slot."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from actserve_evaluation.environments.instance import EnvRecipe, Instance
from actserve_policy.errors import InvalidInput

Call: TypeAlias = tuple[int, Callable[[Instance, Any], Any], Any]
"""A slot, a function of its instance and one argument, and that argument. A worker finds the function by its name."""


class Host(dict[int, Instance]):
    """An instance is opened by the first call for its slot."""

    def __init__(self, recipe: EnvRecipe) -> None:
        self._recipe = recipe
        self._made: set[int] = set()

    def __missing__(self, slot: int) -> Instance:
        instance = Instance(self._recipe)
        if id(instance.env.unwrapped) in self._made:
            raise InvalidInput("the environment's factory must make a new environment each time it is called")
        self[slot] = instance
        self._made.add(id(instance.env.unwrapped))
        return instance

    def run(self, calls: Sequence[Call]) -> list[Any]:
        return [function(self[slot], argument) for slot, function, argument in calls]

    def close(self) -> None:
        self._made.clear()
        with contextlib.ExitStack() as stack:  # closes the others even if one fails
            while self:
                stack.callback(self.popitem()[1].close)
