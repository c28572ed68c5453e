"""The episodes that a canary's draw assigned to one of two versions, and which of them can be judged so far."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.spaces import Array

_STRAGGLERS = 0.01
"""The share of a period's episodes that may go on for ever, or change version, without holding up the later ones."""


class EpisodeStatus(IntEnum):
    """The first three are the log's `State`, for an episode that one version answered."""

    SCORED = 0
    GAP = 1
    UNFINISHED = 2
    MIXED = 3
    WAITING = 4
    """Whole, but begun after one that may yet finish."""
    UNREWARDED = 5
    """A gap in its rewards alone."""


class Period(NamedTuple):
    """The time of one release, and so of one percentage."""

    release: int
    percent: float


@dataclass(frozen=True)
class CanaryTrial:
    """An entry in each array for every episode. Times are in seconds since 1970."""

    candidate: str
    baseline: str
    periods: list[Period]
    cells: Array
    """2 × the place of its period, plus 1 if it is the candidate's."""
    keys: Array
    starts: Array
    spans: Array
    """From its first decision to its last decision or reward."""
    states: Array
    """A `EpisodeStatus` other than `WAITING`."""
    returns: Array
    now: float
    patience: float
    """How long the slowest episodes have taken to finish."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Where the episodes came from, in enough detail to get them again."""

    @cached_property
    def settled(self) -> Array:
        """Whether an episode began before all those of its period that may yet finish.

        The first episodes to finish are the short ones, so the finished ones of a later time are no fair sample.
        """
        rows = np.flatnonzero(self.states)
        start, span, period = self.starts[rows], self.spans[rows], self.cells[rows] >> 1
        age, mixed = self.now - start, self.states[rows] == EpisodeStatus.MIXED
        young = ~mixed & (age <= self.patience)
        # One that has been silent for longer than it ever ran, and than any took to finish, was abandoned.
        straggling = mixed | (~young & (age - span <= np.maximum(self.patience, span)))
        ends = np.full(len(self.periods), math.inf)
        np.minimum.at(ends, period[young], start[young])
        for place in np.unique(period[straggling]):
            begun = self.starts[self.cells >> 1 == place]
            begun.sort()
            cuts = np.append(np.sort(start[straggling & (period == place)]), math.inf)
            bearable = np.arange(len(cuts)) <= _STRAGGLERS * np.searchsorted(begun, cuts)
            ends[place] = min(ends[place], cuts[bearable][-1])
        settled: Array = self.starts < ends.repeat(2)[self.cells]
        return settled

    @cached_property
    def statuses(self) -> Array:
        return np.where(
            ~self.settled & (self.states == EpisodeStatus.SCORED), np.uint8(EpisodeStatus.WAITING), self.states
        )

    @cached_property
    def scored(self) -> Array:
        scored: Array = self.statuses == EpisodeStatus.SCORED
        return scored
