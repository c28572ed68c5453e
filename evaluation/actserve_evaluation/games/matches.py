"""Two players against each other, in a game with opposed sides."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from actserve_evaluation.games.loop import Role
from actserve_evaluation.games.player import GamePlayer
from actserve_policy.spaces import Array


@dataclass
class Tally:
    """A game is won with a higher return than the other side's, or than the mean of several others."""

    wins: int = 0
    draws: int = 0
    losses: int = 0

    def add(self, own: float, others: float) -> None:
        if math.isclose(own, others, abs_tol=1e-9):
            self.draws += 1
        elif own > others:
            self.wins += 1
        else:
            self.losses += 1


class Match:
    """Each seed is played once for each side, with the first player there and the second on all others.

    So both get the same deals and the same first moves, and much of the luck cancels.
    """

    def __init__(
        self, player: GamePlayer, first: Role, second: Role, on_progress: Callable[[int, int], object] = lambda *_: None
    ) -> None:
        """`on_progress` gets the number of games that are finished, and of those planned so far."""
        self.tally = Tally()
        self._player = player
        self._roles = first, second
        self._on_progress = on_progress
        self._finished = 0

    def play(self, seeds: range) -> Array:
        """[player, seed, the first player's side]: their returns. The second's is a mean over its sides."""
        player = self._player
        sides = player.roster.sides
        returns = np.empty((2, len(seeds), len(sides)))
        planned = self._finished + returns[0].size
        for number, side in enumerate(sides):
            for game in player.play_lineups(player.lineup(seed, *self._roles, side) for seed in seeds):
                own = game.total(side)
                others = sum(game.total(other) for other in sides if other != side) / (len(sides) - 1)
                returns[:, seeds.index(game.lineup.seed), number] = own, others
                self.tally.add(own, others)
                self._finished += 1
                self._on_progress(self._finished, planned)
        return returns
