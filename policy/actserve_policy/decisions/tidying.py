"""Merging a policy's whole log, and erasing from it for good. Either can be killed, and the next run finishes it."""

from collections.abc import Collection
from datetime import datetime
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.decisions.erasures import ID_COLUMNS
from actserve_policy.decisions.keys import HOUR, KINDS, Hour, Kind, hours
from actserve_policy.decisions.merging import Merger
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import InvalidInput

_SCRUBS = 3
"""Each pass can find more episodes of an erased key. The limit ends the work if a caller keeps using that key."""


class Tidied(NamedTuple):
    replaced: int
    """How many files."""
    written: int
    problems: list[str]
    """One for each file that cannot be read, and was left as it is."""


class Erased(NamedTuple):
    episodes: int
    decisions: int
    rewards: int
    problems: list[str]
    """One for each file that cannot be read, and may still hold such rows."""


def merge_log(
    log: DecisionLog, since: datetime | None = None, before: datetime | None = None, *, give_way: bool = False
) -> Tidied:
    """Merges the hours from `since` on that had ended by `before`, and finishes any erasure that was cut short."""
    merger = Merger(log, give_way=give_way)
    for kind in KINDS:
        for hour in hours(log.blobs, log.name, kind, since):
            if before and hour.start + HOUR > before:
                break
            if not hour.is_merged():
                hour = hour.again(log.blobs)  # the hours before it may have taken long
                merger.merge(hour, {file for file in hour.files() if not file.generation})
    scrubber = _finish_erasures(log)
    problems = list((merger.damaged | scrubber.damaged).values())
    return Tidied(
        replaced=merger.replaced + scrubber.replaced, written=merger.written + scrubber.written, problems=problems
    )


def erase(log: DecisionLog, *, keys: Collection[str] = (), episodes: Collection[str] = ()) -> Erased:
    """Removes these episodes and those of these keys, with the keys' other decisions, now and whenever more arrive."""
    if not (keys or episodes) or not all([*keys, *episodes]):
        raise InvalidInput("a key or an episode's id is needed, and it cannot be empty")
    log.check_exists()
    found = set(episodes) | set(_rows_of(log, "decisions", keys, ())["episode_id"].drop_null().to_pylist())
    decisions = _rows_of(log, "decisions", keys, found)
    rewards = _rows_of(log, "rewards", (), found)
    log.erasures.add(keys, found)
    problems = list(_finish_erasures(log).damaged.values())
    ids = pa.chunked_array(decisions["episode_id"].chunks + rewards["episode_id"].chunks, pa.string())
    episode_count = pc.count_distinct(ids).as_py()
    return Erased(episodes=episode_count, decisions=len(decisions), rewards=len(rewards), problems=problems)


def _rows_of(log: DecisionLog, kind: Kind, keys: Collection[str], episodes: Collection[str]) -> pa.Table:
    """The `episode_id` of each row that has one of these keys or episodes."""
    wanted = {"episode_key": pa.array(keys, pa.string()), "episode_id": pa.array(episodes, pa.string())}
    found = [pa.table({"episode_id": pa.array([], pa.string())})]
    for table in log.batches(kind, ID_COLUMNS[kind], coded=True) if keys or episodes else ():
        matches = [pc.is_in(table[name], wanted[name]).to_numpy() for name in ID_COLUMNS[kind]]
        found.append(table.select(["episode_id"]).filter(sum(matches) > 0).cast(found[0].schema))
    return pa.concat_tables(found)


def _finish_erasures(log: DecisionLog) -> Merger:
    merger = Merger(log)
    log.erasures.refresh()
    for _ in range(_SCRUBS):
        if not (unfinished := log.erasures.unfinished()):
            break
        starts = [record.since for record in unfinished.values()]
        since = min(filter(None, starts)) if all(starts) else None
        for kind in KINDS:
            for hour in hours(log.blobs, log.name, kind, since):
                _scrub(merger, hour)
        if merger.damaged:
            break
        log.erasures.finish(unfinished)
    return merger


def _scrub(merger: Merger, hour: Hour) -> None:
    """Replaces the files that hold an erased row. Those that servers add meanwhile are left to the hour's merging."""
    log = merger.log
    open_ids = partial(merger.open, columns=ID_COLUMNS[hour.kind])
    files = hour.files()
    checked = set()
    while files:
        checked.update(files)
        pieces = (piece for _, piece in log.each(open_ids, files) if piece)
        tainted = {piece.file for piece in pieces if log.erasures.erased(piece.table).any()}
        if tainted or hour.half_written():
            merger.merge(hour.again(log.blobs), tainted)
        elif all(map(merger.may_be_readable, files)):
            return
        hour = hour.again(log.blobs)  # a rival may have moved the rows to another file
        files = [file for file in hour.files() if file.generation and file not in checked]
