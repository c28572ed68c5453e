"""The hold-out split of a log, and which episodes a version was trained on. An estimate on those would be biased."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.bundle.manifest import TrainedRows
from actserve_policy.decisions.reading import from_microseconds, in_microseconds, microseconds
from actserve_policy.decisions.records import is_imported
from actserve_policy.decisions.rows import hashed, hashes
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array

COLUMNS = "episode_key", "digest"
"""What these functions need in a table of decisions, beside `DECISION_COLUMNS`."""


def units(table: pa.Table) -> Array:
    """For each row, a number that the episodes of one key share, as they are not independent."""
    keys = hashed(table["episode_key"])
    return np.where(keys == 0, hashed(table["episode_id"]), keys)


def is_held_back(table: pa.Table, share: float) -> Array:
    """Stored bundles rely on this choice, so it can never change. A larger share holds all of a smaller one."""
    held: Array = (splitmix64(units(table)) >> np.uint64(11)) * 2.0**-53 < share
    return held


def trained_rows(name: str, steps: pa.Table, held_back: float) -> TrainedRows:
    """The record of training on these steps of a policy's log, from which that share was held back."""
    imported = is_imported(steps)
    times = microseconds(steps)[~imported]
    return TrainedRows(
        log=name,
        since=from_microseconds(times.min()) if len(times) else None,
        until=from_microseconds(times.max()) if len(times) else None,
        imports=tuple(sorted(pc.unique(steps["digest"].filter(imported)).to_pylist())),
        held_back=held_back,
    )


def joined(earlier: Sequence[TrainedRows], new: TrainedRows) -> tuple[TrainedRows, ...]:
    """All that a version has seen, if it goes on from one that had seen the `earlier` rows."""
    alike = [new, *(rows for rows in earlier if (rows.log, rows.held_back) == (new.log, new.held_back))]
    both = TrainedRows(
        log=new.log,
        since=min((rows.since for rows in alike if rows.since), default=None),
        until=max((rows.until for rows in alike if rows.until), default=None),
        imports=tuple(sorted({digest for rows in alike for digest in rows.imports})),
        held_back=new.held_back,
    )
    return *(rows for rows in earlier if rows not in alike), both


def was_trained_on(trained_on: Sequence[TrainedRows], name: str, table: pa.Table) -> Array:
    """For each decision in the log of `name`, whether training may have seen it."""
    seen = np.zeros(len(table), bool)
    times = microseconds(table)
    imported = is_imported(table)
    for rows in trained_on:
        within = imported & np.isin(hashed(table["digest"]), hashes(rows.imports))
        if rows.log == name and rows.until:
            since = in_microseconds(rows.since) if rows.since else 0
            within |= ~imported & (since <= times) & (times <= in_microseconds(rows.until))
        seen |= within & ~is_held_back(table, rows.held_back)
    return seen
