"""The open games of one environment. They are all in this process."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from actserve_evaluation.environments.hosts import Call
from actserve_evaluation.environments.instance import EnvRecipe, Instance
from actserve_evaluation.environments.pool import Pool, PoolLayout
from actserve_evaluation.environments.user_code import running_user_code
from actserve_evaluation.games.adapters import Game, open_game


class GamePool(Pool):
    def __init__(self, recipe: EnvRecipe, layout: PoolLayout) -> None:
        super().__init__(recipe, layout)
        self._games: dict[int, Game] = {}

    def game(self, slot: int) -> Game:
        """Opened when first used."""
        if slot not in self._games:
            self._games[slot] = open_game(self.recipe.maker.make(), self.recipe)
        return self._games[slot]

    def run(self, calls: Sequence[Call]) -> list[Any]:
        """Only for drawing. `play_games` steps the games itself."""
        assert all(function is Instance.render for _, function, _ in calls)
        with running_user_code(f"the render of {self.recipe.maker.id}"):
            return [np.array(self.game(slot).env.render(), np.uint8) for slot, _, _ in calls]

    def close(self) -> None:
        with running_user_code(f"the close of {self.recipe.maker.id}"), contextlib.ExitStack() as stack:
            stack.callback(super().close)
            while self._games:
                stack.callback(self._games.popitem()[1].env.close)
