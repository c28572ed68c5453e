"""Independent learners, and what steps them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array
from actserve_trainer.tables.settings import TableSettings

RECORDED_LEARNERS = 256
"""The training curve is the mean of the first so many."""


class Population(NamedTuple):
    """All that the learners carry from one episode to the next. The first axis is the learner."""

    q: Array
    """[learners, states * actions]"""
    updates: Array
    """How often each entry of `q` was updated."""
    counter: Array
    """The position in each learner's stream of random numbers."""
    steps: Array
    learning_rate: Array
    excess: Array
    """How far epsilon is above its end."""

    @classmethod
    def new(cls, states: int, actions: int, settings: TableSettings) -> "Population":
        count = settings.learners
        return cls(
            q=np.zeros((count, states * actions)),
            updates=np.zeros((count, states * actions), np.uint16),
            counter=splitmix64(splitmix64(np.array([settings.seed], np.uint64)) + np.arange(count, dtype=np.uint64)),
            steps=np.zeros(count, np.int64),
            learning_rate=np.full(count, settings.learning_rate),
            excess=np.full(count, settings.epsilon_start - settings.epsilon_end),
        )


class Engine(ABC):
    """Holds the population while it learns."""

    _population: Population

    @abstractmethod
    def play(self, first: int, episodes: int) -> tuple[Array, Array]:
        """Every learner plays from its episode `first` on: between 1 and `episodes` of them, for about a second.

        Returns the episodes' returns and lengths, as [recorded learners, episodes played].
        """

    def steps(self) -> Array:
        return self._population.steps

    def get(self) -> Population:
        return self._population

    def set(self, population: Population) -> None:
        self._population = population

    @abstractmethod
    def close(self) -> None: ...
