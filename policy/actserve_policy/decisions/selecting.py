"""Chosen decisions of a log, each once and with its reward, whether or not their episodes are whole."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.decisions.keys import LogFile
from actserve_policy.decisions.reading import (
    CLOCK_SKEW,
    DecisionLog,
    from_microseconds,
    grouped,
    in_microseconds,
    microseconds,
)
from actserve_policy.decisions.rows import (
    DECISION,
    DECISION_COLUMNS,
    REWARD,
    REWARD_COLUMNS,
    decision_rows,
    last_attempts,
    reward_rows,
)
from actserve_policy.decisions.scanning import Partitions
from actserve_policy.decisions.step_rewards import step_rewards
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

_FROM_REWARD = "reward", "terminated", "truncated"
_LONGEST_FLUSH = timedelta(hours=1)
_CHOSEN = np.dtype([("place", "u8"), ("time", "i8"), ("reward", "f8"), ("terminated", "?"), ("truncated", "?")])
"""A place is the file's number, and in its lower 32 bits the row's."""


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
    """Only so many, of the newest."""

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
    numbers: dict[LogFile, int] = {}
    chosen = _choose(log, selection, rules, numbers)
    if selection.newest:
        chosen = chosen.take(np.lexsort((chosen["place"], chosen["time"]))[-selection.newest :])
    by_place = np.argsort(chosen["place"])
    starts = np.searchsorted(chosen["place"], np.arange(len(numbers) + 1, dtype=np.uint64) << 32, sorter=by_place)
    wanted = {file: by_place[starts[number] : starts[number + 1]] for file, number in numbers.items()}
    for group in grouped(log.read(sorted(file for file in wanted if len(wanted[file])), {"decisions": columns})):
        rows = chosen.take(np.concatenate([wanted[file] for file in group]))
        offsets = np.cumsum([0, *map(len, group.values())])[:-1].repeat([len(wanted[file]) for file in group])
        order = np.argsort(rows["time"], kind="stable")
        table = pa.concat_tables(group.values()).take((offsets + rows["place"].astype(np.uint32))[order])
        for name in _FROM_REWARD:
            table = table.append_column(name, pa.array(rows[name][order], from_pandas=True))  # NaN becomes null
        yield table.combine_chunks()


def _choose(log: DecisionLog, selection: Selection, rules: RewardRules, numbers: dict[LogFile, int]) -> Array:
    """The `_CHOSEN` rows, in any order. Each file that is looked at is given its number."""
    chosen, oldest = bytearray(), None
    with closing(Partitions(DECISION)) as decisions, closing(Partitions(REWARD)) as rewards:
        for rows in _matches(log, selection, numbers):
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


def _matches(log: DecisionLog, selection: Selection, numbers: dict[LogFile, int]) -> Iterator[Array]:
    """`DECISION` rows whose key is their place, from the newest files back."""
    since, until, found = selection.since, selection.until, 0
    files = takewhile(lambda file: not since or file.time >= since, log.newest_first("decisions"))
    recent = (file for file in files if not until or file.time < until + _LONGEST_FLUSH + CLOCK_SKEW)
    for group in grouped(log.read(recent, {"decisions": [*DECISION_COLUMNS, "episode_key", "evaluation"]})):
        table = pa.concat_tables(group.values()).combine_chunks()
        places = [(numbers.setdefault(file, len(numbers)) << 32) + np.arange(len(own)) for file, own in group.items()]
        if (held := selection.holds(table)).any():
            rows = decision_rows(table.filter(held))
            rows["key"] = np.concatenate(places)[held]
            yield rows
            if selection.newest and (found := found + len(rows)) >= 4 * selection.newest:  # some may be retries
                return


def _chosen(decisions: Array) -> Array:
    rows = np.zeros(len(decisions), _CHOSEN)
    rows["place"], rows["time"], rows["reward"] = decisions["key"], decisions["time"], np.nan
    return rows
