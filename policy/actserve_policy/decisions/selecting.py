"""Chosen decisions of a log, each once and with its reward, whether or not their episodes are whole."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.decisions.imports import imports_of
from actserve_policy.decisions.keys import HOUR, Hour
from actserve_policy.decisions.reading import (
    CLOCK_SKEW,
    FILE_HOUR,
    DecisionLog,
    from_microseconds,
    in_microseconds,
    microseconds,
)
from actserve_policy.decisions.records import is_imported
from actserve_policy.decisions.rows import (
    DECISION,
    DECISION_COLUMNS,
    REWARD,
    REWARD_COLUMNS,
    decision_rows,
    last_attempts,
    reward_rows,
    run_starts,
    step_names,
)
from actserve_policy.decisions.scanning import Partitions
from actserve_policy.decisions.step_rewards import step_rewards
from actserve_policy.errors import InvalidInput
from actserve_policy.noise import splitmix64
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_FROM_REWARD = "reward", "terminated", "truncated"
_LONGEST_FLUSH = timedelta(hours=1)
_MATCHED_COLUMNS = *DECISION_COLUMNS, "episode_key", "evaluation"
_EARNED = [("reward", "f8"), ("terminated", "?"), ("truncated", "?")]
_CHOSEN = np.dtype([("identity", "u8"), ("time", "i8"), ("order", "u8"), ("hour", "i4"), *_EARNED])
"""`order` is that of reading, and `hour` that of its file."""


@dataclass(frozen=True, kw_only=True)
class Selection:
    episode: str | None = None
    key: str | None = None
    version: int | None = None
    since: datetime | None = None
    until: datetime | None = None
    evaluation: bool = True
    """Whether evaluation traffic is included."""
    newest: int | None = None
    """Keep only this many of the newest."""

    def __post_init__(self) -> None:
        if self.newest is not None and self.newest < 1:
            raise InvalidInput(f"the limit is {self.newest}, but at least 1 is needed")

    def holds(self, table: pa.Table) -> Array:
        times = microseconds(table)
        held: Array = np.ones(len(table), bool) if self.evaluation else ~table["evaluation"].to_numpy()
        held &= times >= in_microseconds(self.since) if self.since else True
        held &= times < in_microseconds(self.until) if self.until else True
        for name, value in ("episode_id", self.episode), ("episode_key", self.key), ("version", self.version):
            held &= True if value is None else pc.equal(table[name], value).fill_null(False).to_numpy()
        return held


def select_decisions(
    log: DecisionLog, columns: Sequence[str], selection: Selection, rules: RewardRules
) -> Iterator[pa.Table]:
    """Tables of the columns, with `reward` (null if there is none), `terminated` and `truncated`. Oldest come first."""
    log.check_exists()
    chosen = _choose(log, selection, rules)
    cut = chosen[:0]
    if selection.newest:
        chosen = chosen.take(np.lexsort((chosen["order"], chosen["time"])))
        cut = chosen[: -selection.newest]
        chosen = chosen[-selection.newest :]
    if not len(chosen):
        return
    finder = _Finder(chosen, cut)
    first = from_microseconds(chosen["time"].min())
    starts = (from_microseconds(0) + hour * HOUR for hour in np.unique(chosen["hour"]).tolist())
    hours = (Hour.listed(log.blobs, log.name, "decisions", start) for start in starts)
    files = (file for hour in hours for file in hour.files() if file.time >= first - CLOCK_SKEW)
    for batch in log.read("decisions", files, list(dict.fromkeys([*columns, *_MATCHED_COLUMNS]))):
        held = batch.filter(selection.holds(batch))
        indices, rows = finder.find(decision_rows(held))
        order = np.argsort(rows["time"], kind="stable")
        table = held.select(columns).take(indices[order])
        for name in _FROM_REWARD:
            table = table.append_column(name, pa.array(rows[name][order], from_pandas=True))  # NaN becomes null
        if len(table):
            yield table.combine_chunks()
        if not finder.missing:
            return


class _Finder:
    """Recognises the chosen rows by their values, as they may have moved to a merged file since they were chosen."""

    def __init__(self, chosen: Array, cut: Array) -> None:
        """The rows of a batch with no ids look alike. Of those, as many as were `cut` are passed over first."""
        self._chosen = chosen.take(np.argsort(chosen["identity"]))
        self._identities = np.append(self._chosen["identity"], np.uint64(2**64 - 1))
        self._met = np.zeros(len(self._identities), np.int64)
        """At the first of each identity, how many of its rows have been met."""
        np.subtract.at(self._met, self._firsts(cut["identity"][np.isin(cut["identity"], self._identities)]), 1)
        self.missing = len(chosen)

    def find(self, decisions: Array) -> tuple[Array, Array]:
        """The indices of the decisions that are chosen, ascending, and their `_CHOSEN` rows."""
        identities = _identities(decisions)
        candidates = np.flatnonzero(self._identities[self._firsts(identities)] == identities)
        candidates = candidates[np.argsort(identities[candidates], kind="stable")]
        firsts = self._firsts(identities[candidates])
        starts = run_starts(firsts)
        ranks = self._met[firsts] + np.arange(len(firsts)) - starts.repeat(np.diff(starts, append=len(firsts)))
        np.add.at(self._met, firsts, 1)
        slots = (firsts + ranks).clip(0, len(self._chosen))
        found = np.flatnonzero((ranks >= 0) & (self._identities[slots] == identities[candidates]))
        found = found[np.argsort(candidates[found])]
        self.missing -= len(found)
        return candidates[found], self._chosen.take(slots[found])

    def _firsts(self, identities: Array) -> Array:
        return np.searchsorted(self._identities, identities)


def _choose(log: DecisionLog, selection: Selection, rules: RewardRules) -> Array:
    """The `_CHOSEN` rows, in any order."""
    chosen = bytearray()
    oldest = None
    with closing(Partitions(DECISION)) as decisions, closing(Partitions(REWARD)) as rewards:
        for rows in _matches(log, selection):
            chosen += _chosen(rows[rows["episode"] == 0]).data  # without an id, nothing is a retry
            decisions.add(rows[rows["episode"] != 0])
            first = from_microseconds(rows["time"].min())
            oldest = min(oldest or first, first)
        for table in log.batches("rewards", REWARD_COLUMNS, oldest - CLOCK_SKEW, coded=True) if oldest else ():
            rewards.add(reward_rows(table))
        for attempts, reported in zip(decisions.drain(), rewards.drain(), strict=True):
            decided = attempts.take(last_attempts(attempts))
            earned, _ = step_rewards(decided, reported, rules)
            earned = earned.where(earned.steps >= 0)
            rows = _chosen(decided)
            for name in _FROM_REWARD:
                rows[name][earned.steps] = earned.rewards[name]
            chosen += rows.data
    return np.frombuffer(chosen, _CHOSEN)


def _matches(log: DecisionLog, selection: Selection) -> Iterator[Array]:
    """`DECISION` rows from the newest files back, with the order of reading as key and their file's hour as label."""
    since = selection.since
    end = None
    if selection.until and not imports_of(log):  # an imported file is far newer than its rows
        end = selection.until + _LONGEST_FLUSH + CLOCK_SKEW
    files = takewhile(lambda file: not since or file.time >= since, log.newest_first("decisions", end))
    enough = 4 * (selection.newest or 0)  # some may be retries
    newest_times = np.zeros(0, np.int64)
    found = 0
    served = 0
    for table in log.read("decisions", files, [*_MATCHED_COLUMNS, FILE_HOUR]):
        held = table.filter(selection.holds(table))
        served += int(np.count_nonzero(~is_imported(held)))
        if enough and len(held):
            newest_times = np.sort(np.append(newest_times, microseconds(held)))[-enough:]
            held = held.filter(~is_imported(held) | (microseconds(held) >= newest_times[0]))
        if len(held):
            rows = decision_rows(held)
            rows["key"] = np.arange(found, found + len(rows))
            rows["label"] = held[FILE_HOUR].to_numpy()
            found += len(rows)
            yield rows
        if enough and served >= enough:
            return


def _chosen(decisions: Array) -> Array:
    rows = np.zeros(len(decisions), _CHOSEN)
    rows["identity"] = _identities(decisions)
    rows["time"] = decisions["time"]
    rows["order"] = decisions["key"]
    rows["hour"] = decisions["label"]
    rows["reward"] = np.nan
    return rows


def _identities(decisions: Array) -> Array:
    identities: Array = splitmix64(step_names(decisions)) + decisions["time"].astype(np.uint64)
    return identities
