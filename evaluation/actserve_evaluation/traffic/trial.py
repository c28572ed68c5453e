"""The episodes that a canary's draw assigned to one of two versions, and which of them can be judged so far."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.segments import Field
from actserve_policy.decisions.fit import Tally
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_STRAGGLERS = 0.01
"""The share of a period's episodes that may go on for ever, or change version, without holding up the later ones."""


class EpisodeStatus(IntEnum):
    """The first four are the log's `EpisodeState`, for an episode that one version answered."""

    SCORED = 0
    GAP = 1
    UNFINISHED = 2
    WAITING = 3
    """Its window is still open, or it is whole but began after one that may yet finish."""
    MIXED = 4


class Period(NamedTuple):
    """The time of one release, and so of one percentage."""

    release: int
    percent: float


@dataclass(frozen=True, kw_only=True)
class CanaryTrial:
    """An entry in each array for every episode. Times are in seconds since 1970."""

    name: str
    candidate: str
    baseline: str
    periods: list[Period]
    cells: Array
    """2 × the index of its period, plus 1 if it is the candidate's."""
    keys: Array
    starts: Array
    spans: Array
    """From its first decision to its last decision or reward."""
    states: Array
    """Its own `EpisodeStatus`. `statuses` also takes the other episodes into account."""
    marks: Array
    returns: Array
    ignored: Array
    """This and `marks` are as in the log's `LoggedEpisodes`."""
    now: float
    patience: float
    """How long the slowest episodes have taken to finish."""
    last_reward: float | None = None
    """When the newest reward came. None if a file gave the returns."""
    slowest_reward: float = 0
    """The most seconds from a decision to its reward."""
    revisable: bool = False
    """Whether a finished episode may yet get further rewards, as others have, with no window to say until when."""
    by: Field | None = None
    field_values: Array | None = None
    """The value of `by` at each episode's first step."""
    rules: RewardRules = field(default_factory=RewardRules)
    models: str = "models"
    """Where the rules are kept."""
    conditions: dict[str, Any] = field(default_factory=dict)
    """Where the episodes came from, in enough detail to get them again."""

    def tally(self, chosen: Array) -> Tally:
        """Counts the chosen episodes that are settled and were answered by one version."""
        chosen = chosen & self.settled & (self.states < EpisodeStatus.WAITING)
        return Tally.of_columns(
            self.states[chosen], self.marks[chosen], self.returns[chosen], self.ignored[chosen], self.slowest_reward
        )

    @cached_property
    def settled(self) -> Array:
        """Whether each episode began before every episode of its period that may still finish.

        Short episodes finish first, so the finished ones from a later time are a biased sample.
        """
        rows = np.flatnonzero(self.states)
        start = self.starts[rows]
        span = self.spans[rows]
        period = self.cells[rows] >> 1
        age = self.now - start
        mixed = self.states[rows] == EpisodeStatus.MIXED
        young = ~mixed & (age <= self.patience + (self.rules.window or 0))
        # An episode is abandoned once it has been silent for longer than it ran, and than any took to finish.
        active = age - span <= np.maximum(self.patience, span)
        if self.rules.window:  # the window alone decides which episodes are over
            active = self.states[rows] == EpisodeStatus.WAITING
            young &= active
        straggling = mixed | (~young & active)
        ends = np.full(len(self.periods), self.now - self.patience if self.revisable else math.inf)
        np.minimum.at(ends, period[young], start[young])
        for index in np.unique(period[straggling]):
            begun = self.starts[self.cells >> 1 == index]
            begun.sort()
            cuts = np.append(np.sort(start[straggling & (period == index)]), math.inf)
            tolerable = np.arange(len(cuts)) <= _STRAGGLERS * np.searchsorted(begun, cuts)
            ends[index] = min(ends[index], cuts[tolerable][-1])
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
