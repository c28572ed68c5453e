"""Whole episodes as they arrive in a log, in memory that grows neither with the log nor with the rules' window."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions import steps
from actserve_policy.decisions.episodes import Assembly, EpisodeState, LoggedEpisodes, Mark, episode_ids
from actserve_policy.decisions.fit import Tally
from actserve_policy.decisions.following_fit import RecentFit
from actserve_policy.decisions.keys import KINDS, Kind
from actserve_policy.decisions.reading import CLOCK_SKEW, DecisionLog, microseconds
from actserve_policy.decisions.rows import decision_rows, indices_in, reward_rows
from actserve_policy.decisions.settled import SettledEpisodes
from actserve_policy.decisions.shelf import NEVER, Rows, Shelf
from actserve_policy.decisions.sparseness import Sparseness
from actserve_policy.decisions.tailing import LogTail
from actserve_policy.decisions.watermark import Watermark
from actserve_policy.description import Record
from actserve_policy.errors import NotFound
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_MICROSECOND = timedelta(microseconds=1)
_SKEW = CLOCK_SKEW // _MICROSECOND
_ROWS_AT_ONCE = 2**17
_NO_RULES = RewardRules()


class Cursor(Record):
    """Where to go on after a restart, in the log's own times: microseconds since 1970.

    An episode is not given again if the rows that had been read made it whole, by the rules of that time.
    """

    began: int = 0
    """When the follower first started. Episodes that had begun by then are skipped."""
    open_since: int = 0
    """The time of the first row of the episodes that were still open."""
    decisions_until: int = 0
    rewards_until: int = 0
    horizon: int = 0
    """Episodes whose window had closed by then have been given already."""
    rules: RewardRules = _NO_RULES

    @classmethod
    def at_end(cls, log: DecisionLog) -> "Cursor":
        """Just after the newest row. Going by this machine's clock would skip rows of a server whose clock is slow."""
        try:
            newest = int(microseconds(log.newest(["time"])[0]).max())
        except NotFound:
            return cls()
        start = min(newest, time.time_ns() // 1000) + 1
        return cls(began=start, open_since=start)


class _Arrival(NamedTuple):
    """How things stood before new rows were read."""

    horizon: int
    caught_up: bool


class EpisodeFollower:
    def __init__(
        self,
        log: DecisionLog,
        columns: Sequence[str],
        cursor: Cursor | None = None,
        *,
        rules: RewardRules = _NO_RULES,
        patience: timedelta = timedelta(minutes=10),
        most_episode_bytes: int = 2**27,
        folder: Path | None = None,
        prepare: Callable[[pa.Table, Kind], pa.Table] = lambda table, _: table,
    ) -> None:
        """Where the rules have no window, an open episode is given up once the log has gone on for `patience` without
        it. Rows that wait may go to temporary files in `folder`. `prepare` may change new rows, such as to cut
        episodes into pieces."""
        self._log = log
        self._declared_rules = rules
        self._window = round((rules.window or 0) * 1e6)
        self._patience = patience // _MICROSECOND
        self._most_episode_bytes = most_episode_bytes
        self._folder = folder
        self._prepare = prepare
        self._start = cursor or Cursor()
        names = steps.step_columns(columns)
        self._tails = {kind: LogTail(log, kind, names[kind], self._start.open_since) for kind in KINDS}
        self._marks = {kind: Watermark(self._start.open_since) for kind in KINDS}
        self._open = {kind: Shelf(folder) for kind in KINDS}
        self._touched = np.zeros(0, np.uint64)
        self._decisions_lag = False
        self._sparseness = Sparseness()
        self._settled = SettledEpisodes(self._assemble_settled, folder)
        self._fit = RecentFit(folder)
        self._without_episode: dict[int, int] = {}
        self.left_out: Counter[str] = Counter()
        """Episodes that had `gaps`, were `unfinished` or had a `reused` id, and `stray_rewards` that none took."""
        self.caught_up = False
        """Whether the last poll did all that there was to do."""

    @property
    def rules(self) -> RewardRules:
        """With 0 for missing rewards, if callers turn out to reward only an episode's last step."""
        return self._sparseness.applied(self._declared_rules)

    @property
    def tally(self) -> Tally:
        """Of the recent episodes, for `misfit`."""
        return self._fit.tally

    @property
    def cursor(self) -> Cursor:
        decisions, rewards = (self._marks[kind].complete for kind in KINDS)
        unread = min(decisions, self._horizon - self._window) if self._reads_behind else decisions
        skew = self._marks["rewards"].newest - rewards
        horizon = min(self._horizon, rewards, self._open["decisions"].first_stamp + self._window - 1)
        start = self._start
        open_since = max(min(self._open["decisions"].first_time, unread) - skew, start.open_since)
        if rewards < start.rewards_until or decisions < start.decisions_until:  # it is still reading them again
            return start.model_copy(update={"open_since": open_since})
        return Cursor(
            began=start.began,
            open_since=open_since,
            decisions_until=decisions,
            rewards_until=rewards,
            horizon=horizon,
            rules=self.rules,
        )

    def versions_in_use(self) -> set[int]:
        """Those that lately decided in an open episode or outside any, evaluation included."""
        since = self._clock - self._patience
        used = {version for version, last in self._without_episode.items() if last >= since}
        for table in self._open["decisions"].tables(["time", "version"]):
            used.update(np.unique(table["version"].to_numpy()[microseconds(table) >= since]).tolist())
        return used

    def poll(self) -> pa.Table:
        """The episodes that have become whole, as `steps` describes. If there are none it may have no columns."""
        try:
            _ = self._log.spaces
        except NotFound:  # there is no decision yet
            self.caught_up = True
            return pa.table({})
        before = _Arrival(self._horizon, self.caught_up)
        self._read(before)
        cutoff = self._horizon - self._window if self._window else self._clock - self._patience
        due = self._open["decisions"].due(cutoff, _ROWS_AT_ONCE)
        touched = np.unique(self._touched)
        self._touched = touched[:0]
        whole = self._settle(np.union1d(due, touched), touched, cutoff, before)
        self._fit.advance(self._horizon, self._clock - self._patience)
        self._drop_stray_rewards()
        nothing_due = self._open["decisions"].first_stamp > cutoff
        self.caught_up = nothing_due and all(tail.caught_up for tail in self._tails.values())
        return whole

    @property
    def _reads_behind(self) -> bool:
        """Whether decisions are read only once their window has closed. That needs one-step episodes: in a longer
        one, only the later decisions tell whether it has fallen silent."""
        return bool(self._window) and self._declared_rules.one_step

    @property
    def _backlog(self) -> int:
        """While there is a backlog: the time up to which it has been read, minus the clock skew between files."""
        kinds = ["rewards"] if self._reads_behind else KINDS
        behind = (tail for kind, tail in self._tails.items() if kind in kinds and not tail.caught_up)
        return min((tail.position - _SKEW for tail in behind), default=NEVER)

    @property
    def _horizon(self) -> int:
        """The time up to which rewards are known to have been read. It stands still while none come."""
        disorder = max(mark.disorder for mark in self._marks.values())
        return min(self._marks["rewards"].newest - disorder, self._backlog)

    @property
    def _newest(self) -> int:
        return max(mark.newest for mark in self._marks.values())

    @property
    def _clock(self) -> int:
        """The log's own present time, which timeouts go by."""
        return min(self._newest, self._backlog)

    def _read(self, before: _Arrival) -> None:
        """Shelves a bounded number of rows. Neither kind runs far ahead of the other."""
        decisions, rewards = (self._tails[kind] for kind in KINDS)
        if not self._decisions_lag:
            self._shelve("rewards", rewards.poll(), before)
        until = None if rewards.caught_up else rewards.position
        self._shelve("decisions", decisions.poll(self._horizon - self._window if self._reads_behind else until), before)
        self._decisions_lag = not decisions.caught_up

    def _shelve(self, kind: Kind, table: pa.Table | None, before: _Arrival) -> None:
        if table is None:
            return
        self._marks[kind].note(microseconds(table), before.caught_up)
        if kind == "rewards":
            self._note_sparseness(table)
        table = self._prepare(table, kind)
        if kind == "decisions":
            self._note_versions(table.filter(table["episode_id"].is_null()))
        table = table.filter(table["episode_id"].is_valid())
        ids = episode_ids((reward_rows if kind == "rewards" else decision_rows)(table), self._declared_rules)
        stamps = np.full(len(ids), self._newest)
        if kind == "decisions" and self._window:
            # A decision whose window seems closed when it is stored is from a slow clock: its reward is yet to come.
            times = microseconds(table)
            stamps = np.where(before.caught_up & (times + self._window <= before.horizon), stamps, times)
        rows = Rows(table, ids, stamps)
        settled = self._settled.holds(ids)
        if late := rows.where(settled):
            self._amend(kind, late)
        self._open[kind].put(rows.where(~settled))
        if not self._window:
            self._touched = np.append(self._touched, ids[~settled])

    def _note_sparseness(self, rewards: pa.Table) -> None:
        rules = self.rules
        self._sparseness.note(rewards)
        if self.rules != rules:
            self._touched = np.append(self._touched, self._open["decisions"].due(NEVER, NEVER))
            self._fit = RecentFit(self._folder)

    def _note_versions(self, decisions: pa.Table) -> None:
        now = self._marks["decisions"].newest
        used = self._without_episode | dict.fromkeys(decisions["version"].unique().to_pylist(), now)
        self._without_episode = {version: last for version, last in used.items() if last >= now - self._patience}

    def _amend(self, kind: Kind, late: Rows) -> None:
        decisions = late if kind == "decisions" else None
        rewards = late if kind == "rewards" else None
        tally = self._settled.amend(decisions, rewards, bool(self._window))
        self._fit.add(tally)
        self.left_out["reused"] += tally.reused
        self._count_stray(rewards)

    def _settle(self, ids: Array, touched: Array, cutoff: int, before: _Arrival) -> pa.Table:
        """Gives those of the episodes that are whole, gives up on those that never will be, and shelves the rest."""
        decisions = self._open["decisions"].take(ids)
        if decisions is None:
            return pa.table({})
        rewards = self._open["rewards"].take(np.unique(decisions.ids))
        assembly = self._assemble(decisions, rewards, self.rules, self._horizon)
        episodes = assembly.episodes
        owners = indices_in(episodes.ids, decisions.ids)
        reward_owners = indices_in(episodes.ids, rewards.ids) if rewards else owners[:0]

        stamps = np.zeros(len(episodes.ids), np.int64)
        np.maximum.at(stamps, owners, decisions.stamps)
        changed = np.isin(episodes.ids, touched)
        stamps[changed] = self._newest
        rows = np.bincount(np.append(owners, reward_owners))
        too_long = rows * (decisions.table.nbytes / len(owners)) > self._most_episode_bytes
        episodes.states[too_long & (episodes.states == EpisodeState.PENDING)] = EpisodeState.UNFINISHED
        whole = episodes.states == EpisodeState.WHOLE
        reused = Mark.REUSED.held(episodes.marks)
        earlier = self._done_before_restart(episodes, decisions, rewards)
        final = (stamps <= cutoff) if self._window else whole | reused
        closed = final | too_long | earlier | (stamps <= cutoff)

        served = (episodes.first["label"] == 0) & ~self._lack_unread_beginning(episodes)
        noted = served & (closed if self._window else changed)
        noted &= episodes.states != EpisodeState.PENDING
        self._fit.note(episodes.where(noted), (final | too_long)[noted], before.horizon if before.caught_up else 0)
        new = closed & served & ~earlier
        self.left_out["reused"] += int((new & ~whole & reused).sum())
        for reason, state in ("gaps", EpisodeState.GAP), ("unfinished", EpisodeState.UNFINISHED):
            self.left_out[reason] += int((new & ~reused & (episodes.states == state)).sum())

        self._open["decisions"].put(decisions._replace(stamps=stamps[owners]).where(~closed[owners]))
        if rewards:  # they have their decisions, and so stay as long as those
            claimed = rewards._replace(stamps=np.full(len(rewards.ids), NEVER))
            self._open["rewards"].put(claimed.where(~closed[reward_owners]))
        remembered = closed & ~too_long
        self._settled.add(decisions.where(remembered[owners]), rewards and rewards.where(remembered[reward_owners]))
        return steps.steps_of(assembly, new & whole, decisions.table, self._reward_table(rewards))

    def _assemble(self, decisions: Rows, rewards: Rows | None, rules: RewardRules, horizon: int) -> Assembly:
        earned = reward_rows(self._reward_table(rewards))
        return steps.assemble_steps(self._log, decisions.table, earned, rules, horizon)

    def _assemble_settled(self, decisions: Rows, rewards: Rows | None) -> LoggedEpisodes:
        return self._assemble(decisions, rewards, self.rules, NEVER).episodes

    def _reward_table(self, rewards: Rows | None) -> pa.Table:
        return rewards.table if rewards else steps.reward_table(self._log)

    def _done_before_restart(self, episodes: LoggedEpisodes, decisions: Rows, rewards: Rows | None) -> Array:
        start = self._start
        done = np.zeros(len(episodes.ids), bool)
        if read := decisions.where(microseconds(decisions.table) <= start.decisions_until):
            earned = rewards and rewards.where(microseconds(rewards.table) <= start.rewards_until)
            then = self._assemble(read, earned, start.rules, start.horizon)
            states = then.episodes.states
            closed = states != EpisodeState.PENDING if start.rules.window else states == EpisodeState.WHOLE
            done[indices_in(episodes.ids, read.ids[then.steps.decision_rows[closed[then.steps.owners]]])] = True
        return done

    def _lack_unread_beginning(self, episodes: LoggedEpisodes) -> Array:
        """Whether each episode began before the cursor. Its first steps are then unread, and not lost."""
        start = self._start
        until = max(start.decisions_until, start.began + _SKEW if start.began else 0)
        lacking: Array = (episodes.first["step"] > 0) & (episodes.first["time"] <= until)
        return lacking

    def _drop_stray_rewards(self) -> None:
        """A reward may be stored before its decision, so one that has none waits for a while."""
        read_until = self._clock
        if self._reads_behind:
            waiting = self._open["decisions"].first_stamp
            position = NEVER if self._tails["decisions"].caught_up else self._tails["decisions"].position
            read_until = min(self._horizon - self._window, waiting, position)
        elif self._window:
            read_until = min(read_until, self._open["decisions"].first_stamp)
        for rows in self._open["rewards"].take_due(read_until - self._patience):
            self._count_stray(rows)

    def _count_stray(self, rewards: Rows | None) -> None:
        if rewards:
            self.left_out["stray_rewards"] += int((microseconds(rewards.table) > self._start.rewards_until).sum())
