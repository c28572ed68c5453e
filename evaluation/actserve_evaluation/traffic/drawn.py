"""Builds a trial from a log's episodes. It keeps those that the canary's draw assigned, and learns from all how long
episodes take.
"""

import array
import logging
from collections.abc import Iterable

import numpy as np

from actserve_evaluation.traffic.groups import FirstValues
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus, Period
from actserve_policy.decisions.episodes import EpisodeState, LoggedEpisodes, Mark
from actserve_policy.decisions.fit import patience
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_TYPE_CODES = {
    "cells": "i",
    "keys": "Q",
    "starts": "d",
    "spans": "f",
    "states": "B",
    "marks": "B",
    "returns": "d",
    "ignored": "f",
}

logger = logging.getLogger(__name__)


class DrawnEpisodes:
    def __init__(self, parts: Iterable[LoggedEpisodes], first_values: FirstValues | None = None) -> None:
        """An episode's label is that of its assignment, or 0 if the draw did not assign it."""
        self._first_values = first_values
        codes = _TYPE_CODES | ({"ids": "Q"} if first_values else {})
        self.rewarded = 0
        """How many episodes have a reward, whether or not the draw assigned them."""
        self._revised = False
        self._last_record = 0.0
        self._slowest_reward = 0.0
        kept = {name: array.array(code) for name, code in codes.items()}  # they grow in place, unlike numpy's
        durations = array.array("f")
        for part in parts:
            self.rewarded += int(np.count_nonzero(Mark.REWARDED.held(part.marks)))
            self._revised |= bool(Mark.REVISED.held(part.marks).any())
            self._last_record = max(self._last_record, part.latest.max(initial=0) / 1e6)
            self._slowest_reward = max(self._slowest_reward, part.delays.max(initial=0) / 1e6)
            columns = _columns(part)
            durations.frombytes(columns["spans"][part.states == EpisodeState.WHOLE].tobytes())
            drawn = np.flatnonzero(part.first["label"])
            for name, column in kept.items():
                column.frombytes(columns[name][drawn].astype(column.typecode).tobytes())
        self._patience = patience(np.asarray(durations))
        self._columns = {name: np.asarray(column) for name, column in kept.items()}

    def trial(
        self,
        name: str,
        versions: tuple[int, int],
        periods: list[Period],
        cells: Array,
        *,
        rules: RewardRules,
        horizon: float,
        clock: float,
        listed: bool = False,
    ) -> CanaryTrial:
        """`versions` are the baseline and the candidate. `cells` has each label's cell, or -1 for another model's.

        `horizon` is the scan's and `clock` the reader's, in seconds. `listed` says that a file gave the returns.
        """
        columns = self._columns
        columns["cells"] = cells[columns["cells"]]
        wanted = columns["cells"] >= 0
        if not wanted.all():
            wanted &= columns["starts"] > columns["starts"][~wanted].max()  # drop both sides from then
            logger.warning("%d episodes are left out, as other models had these numbers then", np.sum(~wanted))
            columns = {column: columns.pop(column)[wanted] for column in list(columns)}
        return CanaryTrial(
            name=name,
            candidate=f"{name}@{versions[1]}",
            baseline=f"{name}@{versions[0]}",
            periods=periods,
            cells=columns["cells"],
            keys=columns["keys"],
            starts=columns["starts"],
            spans=columns["spans"],
            states=columns["states"],
            marks=columns["marks"],
            returns=columns["returns"],
            ignored=columns["ignored"],
            now=horizon if listed or rules.window else max(clock, self._last_record),
            patience=self._patience,
            last_reward=None if listed else horizon,
            slowest_reward=self._slowest_reward,
            revisable=self._revised and not rules.window and rules.combine != "first",
            by=self._first_values.field if self._first_values else None,
            field_values=self._first_values.of(columns["ids"]) if self._first_values else None,
            rules=rules,
        )


def _columns(episodes: LoggedEpisodes) -> dict[str, Array]:
    return {
        "ids": episodes.ids,
        "cells": episodes.first["label"],
        "keys": episodes.first["key"],
        "starts": episodes.first["time"] / 1e6,
        "spans": ((episodes.latest - episodes.first["time"]) / 1e6).astype(np.float32),
        "states": np.where(episodes.one_version, episodes.states, np.uint8(EpisodeStatus.MIXED)),
        "marks": episodes.marks,
        "returns": episodes.returns,
        "ignored": episodes.ignored.clip(max=np.finfo(np.float32).max),
    }
