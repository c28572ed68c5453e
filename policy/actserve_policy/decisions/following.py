"""Whole episodes as they arrive in a log, at a cost that does not grow with it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions import rows, steps
from actserve_policy.decisions.episodes import EpisodeState, LoggedEpisodes
from actserve_policy.decisions.fit import Tally
from actserve_policy.decisions.keys import KINDS, Kind, LogFile
from actserve_policy.decisions.reading import (
    CLOCK_SKEW,
    DecisionLog,
    from_microseconds,
    grouped,
    in_microseconds,
    microseconds,
)
from actserve_policy.decisions.sparseness import Sparseness
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array


class Cursor(NamedTuple):
    """Where to go on after a restart, as two times in microseconds since 1970."""

    open_since: int = 0
    """The first row of the episodes that were still open."""
    read_until: int = 0
    """An episode that ended by then is not given again."""

    @classmethod
    def now(cls) -> "Cursor":
        now = time.time_ns() // 1000
        return cls(now, now)


class EpisodeFollower:
    def __init__(
        self,
        log: DecisionLog,
        columns: Sequence[str],
        cursor: Cursor | None = None,
        *,
        patience: timedelta = timedelta(minutes=10),
        most_open_bytes: int = 2**28,
        sparse_rewards: bool = False,
        prepare: Callable[[pa.Table, Kind], pa.Table] = lambda table, _: table,
    ) -> None:
        """An open episode is given up once the log has gone on for `patience` without it, or the quietest ones when
        they hold too much. `prepare` may change new rows, such as to cut episodes into pieces."""
        self._log, self._columns, self._prepare = log, steps.step_columns(columns), prepare
        self._patience, self._most_open_bytes, self._sparseness = patience, most_open_bytes, Sparseness()
        self._rules = RewardRules().with_sparse_rewards(sparse_rewards)
        self._start = self.cursor = cursor or Cursor()
        self._position = from_microseconds(self._start.open_since)
        self._seen: dict[Kind, set[str]] = {kind: set() for kind in KINDS}
        self._backlog: deque[LogFile] = deque()
        self._open: dict[Kind, list[pa.Table]] = {kind: [] for kind in KINDS}
        self._given: set[int] = set()
        self._given_when: deque[tuple[datetime, list[int]]] = deque()
        self._without_episode: dict[int, datetime] = {}
        self.counts = Tally()
        """Of the episodes that were given, and given up."""
        self.caught_up = False
        """Whether the last poll read all that the log then held."""

    @property
    def versions_in_use(self) -> dict[int, datetime]:
        """The time of each version's last decision in an open episode or outside any, evaluation included."""
        used = self._without_episode.copy()
        for table in self._open["decisions"]:
            _note_versions(table, used)
        return used

    def poll(self) -> pa.Table:
        """The episodes that have become whole, as `steps` describes. If there are none it may have no columns."""
        if not self._read() or not self._open["decisions"]:
            return pa.table({})
        decisions = pa.concat_tables(self._open["decisions"])
        rewards = pa.concat_tables(self._open["rewards"] or [steps.reward_table(self._log)])
        reward_rows = rows.reward_rows(rewards)
        assembly = steps.assemble_steps(self._log, decisions, reward_rows, self._sparseness.applied(self._rules), 0)
        found = assembly.episodes

        whole = found.states == EpisodeState.WHOLE
        repeated = np.fromiter(map(self._given.__contains__, found.ids.tolist()), bool)
        stale = in_microseconds(self._position - self._patience)
        closed = whole | repeated | (found.latest < stale)
        closed |= self._quietest(found, ~closed, decisions.nbytes / max(len(decisions), 1))
        new = closed & ~repeated & (found.first["label"] == 0) & (found.latest > self._start.read_until)
        self.counts = self.counts + Tally.of(found.where(new))
        self._remember(found.ids[whole & ~repeated].tolist())

        # A reward may be stored before its decision, so one that has none yet waits too.
        earners = rows.places(found.ids, reward_rows["episode"])
        waiting = np.where(earners < 0, reward_rows["time"] >= stale, ~np.append(closed, True)[earners])
        still_open = decisions.filter(~closed[rows.places(found.ids, rows.hashed(decisions["episode_id"]))])
        self._open = {"decisions": [still_open.combine_chunks()], "rewards": [rewards.filter(waiting).combine_chunks()]}
        until = in_microseconds(self._position)
        self.cursor = Cursor(int(microseconds(still_open).min(initial=until)), max(until, self._start.read_until))
        return steps.steps_of(assembly, new & whole, decisions, rewards)

    def _read(self) -> bool:
        """Adds a bounded number of rows to the open ones. False if there was no file."""
        self.caught_up = not self._backlog
        if self.caught_up:
            self._backlog.extend(sorted(file for kind in KINDS for file in self._new_files(kind)))
        if not self._backlog or not (self._open["decisions"] or self._log.has_decisions()):
            return False
        with contextlib.closing(self._log.read(self._backlog, self._columns)) as tables:
            group = next(grouped(tables), {})
        last = max(group, default=self._backlog[-1])
        while self._backlog and self._backlog[0] <= last:
            self._backlog.popleft()
        self.caught_up &= not self._backlog
        self._position = max(self._position, min(last.time, datetime.now(UTC)))
        new: dict[Kind, list[pa.Table]] = {}
        for file, table in group.items():
            new.setdefault(file.kind, []).append(table)
        for kind, parts in new.items():
            table = pa.concat_tables(parts).combine_chunks()
            if kind == "rewards":
                self._sparseness.note(table)
            elif table["episode_id"].null_count:
                _note_versions(table.filter(table["episode_id"].is_null()), self._without_episode)
                table = table.filter(table["episode_id"].is_valid())
            self._open[kind].append(self._prepare(table, kind))
        return True

    def _new_files(self, kind: Kind) -> list[LogFile]:
        """Files are not stored in the order of their times, so the last few minutes are listed again."""
        since = max(self._position - CLOCK_SKEW, from_microseconds(self._start.open_since))
        first = LogFile(since, "", 0, self._log.name, kind).key.rpartition("/")[2]
        entries = {entry for entry in self._log.entries(kind, since) if entry >= first}
        new, self._seen[kind] = entries - self._seen[kind], entries
        return [file for entry in new if (file := LogFile.parse(self._log.name, kind, entry))]

    def _quietest(self, found: LoggedEpisodes, still_open: Array, row_bytes: float) -> Array:
        """The open episodes that must go, for the others to fit."""
        order = np.argsort(-found.latest)
        beyond = np.empty(len(order), bool)
        beyond[order] = (found.steps * still_open)[order].cumsum() * row_bytes > self._most_open_bytes
        return beyond

    def _remember(self, ids: list[int]) -> None:
        """A late retry of a short episode would make it whole a second time."""
        self._given.update(ids)
        self._given_when.append((self._position, ids))
        while self._given_when[0][0] < self._position - CLOCK_SKEW:
            self._given.difference_update(self._given_when.popleft()[1])
        stale = self._position - self._patience
        self._without_episode = {version: last for version, last in self._without_episode.items() if last >= stale}


def _note_versions(decisions: pa.Table, used: dict[int, datetime]) -> None:
    for row in decisions.group_by("version", use_threads=False).aggregate([("time", "max")]).to_pylist():
        used[row["version"]] = max(row["time_max"], used.get(row["version"], row["time_max"]))
