"""Whether a growing log has lately fitted its reward rules."""

from collections import deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.episodes import EpisodeState, LoggedEpisodes
from actserve_policy.decisions.fit import MOST_LEFT_OUT, Tally, patience
from actserve_policy.decisions.shelf import Rows, Shelf
from actserve_policy.spaces import Array

LATEST_EPISODES = 500
_REMEMBERED_EPISODES = 100_000
_SAMPLE = 10_000
_MOST_MEDIANS = 10


class _MovingTally:
    """A tally of the latest `episodes`, or up to about a tenth more."""

    def __init__(self, episodes: int) -> None:
        self._episodes = episodes
        self._parts = deque([Tally()])

    @property
    def total(self) -> Tally:
        return sum(self._parts, Tally())

    def add(self, tally: Tally) -> None:
        if tally.settled and self._parts[-1].settled >= self._episodes / 10:
            self._parts.append(Tally())
        self._parts[-1] += tally
        while sum(part.settled for part in self._parts) - self._parts[0].settled >= self._episodes:
            self._parts.popleft()


class RecentFit:
    def __init__(self, folder: Path | None) -> None:
        self._remembered = _MovingTally(_REMEMBERED_EPISODES)
        self._latest = _MovingTally(LATEST_EPISODES)
        self._spans = np.zeros(0, np.int64)
        self._sizes = np.zeros(0)
        """Of the latest returns that were not 0."""
        self._awaited = Shelf(folder)

    @property
    def tally(self) -> Tally:
        """An ignored reward counts as ten median returns at most, or one outlier would pause a follower for good."""
        tally = self._remembered.total
        if not (tally.ignored and len(self._sizes)):
            return tally
        most = (tally.revised + tally.overrun) * _MOST_MEDIANS * float(np.median(self._sizes))
        return replace(tally, ignored=min(tally.ignored, most))

    def add(self, tally: Tally) -> None:
        self._remembered.add(tally)
        self._latest.add(tally)
        # Forget a problem that has ended. Otherwise it would take fifty times as many good episodes to dilute it.
        remembered = self._remembered.total
        latest = self._latest.total
        crash_is_over = _loses_many(remembered) and not _loses_many(latest)
        revisions_are_over = remembered.revised > MOST_LEFT_OUT * remembered.settled and not latest.revised
        if crash_is_over or revisions_are_over:
            self._remembered = _MovingTally(_REMEMBERED_EPISODES)
            self._remembered.add(latest)

    def note(self, episodes: LoggedEpisodes, settled: Array, seen: int) -> None:
        """Episodes as they are now. None of their new rows had come by the time `seen`."""
        self._awaited.take(episodes.ids)
        self.add(Tally.of(episodes.where(settled)))
        spans = (episodes.latest - episodes.first["time"])[episodes.states == EpisodeState.WHOLE]
        self._spans = np.append(self._spans, spans)[-_SAMPLE:]
        returns = episodes.returns[settled]
        self._sizes = np.append(self._sizes, np.abs(returns[returns != 0]))[-_SAMPLE:]
        awaited = episodes.where(~settled & (episodes.states != EpisodeState.PENDING))
        columns = {name: getattr(awaited, name) for name in ("states", "marks", "returns", "ignored")}
        table = pa.table({"time": awaited.latest} | columns)
        self._awaited.put(Rows(table, awaited.ids, np.maximum(awaited.latest, seen)))

    def advance(self, horizon: int, given_up: int) -> None:
        """Counts the open episodes that have been silent for longer than others take, or since `given_up`.

        If it waited for their timeout, a follower could meanwhile release versions that saw only the clicks.
        """
        for rows in self._awaited.take_due(int(max(horizon - patience(self._spans), given_up))):
            states, marks, returns, ignored = (column.to_numpy() for column in rows.table.columns[1:])
            self.add(Tally.of_columns(states, marks, returns, ignored, slowest=0))


def _loses_many(tally: Tally) -> bool:
    return tally.left_out > MOST_LEFT_OUT * tally.settled
