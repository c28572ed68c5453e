"""A buffer of rows, indexed by episode. Beyond a few MiB, it spills to temporary files."""

import mmap
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.reading import microseconds
from actserve_policy.errors import ActserveError
from actserve_policy.spaces import Array

NEVER = 2**62
_MOST_RUNS_IN_MEMORY = 8
_BYTES_IN_MEMORY = 2**23


class Rows(NamedTuple):
    table: pa.Table
    """It has a `time`."""
    ids: Array
    """Of each row's episode."""
    stamps: Array
    """When each row is due. The shelf's owner chooses the unit, such as a time or a count of bytes."""

    @classmethod
    def joined(cls, parts: Iterable["Rows | None"]) -> "Rows | None":
        found = [part for part in parts if part is not None]
        if not found:
            return None
        tables, ids, stamps = zip(*found, strict=True)
        return cls(pa.concat_tables(tables).combine_chunks(), np.concatenate(ids), np.concatenate(stamps))

    def at(self, indices: Array) -> "Rows":
        return Rows(self.table.take(indices), self.ids[indices], self.stamps[indices])

    def where(self, chosen: Array) -> "Rows | None":
        return self.at(np.flatnonzero(chosen)) if chosen.any() else None


class _Run:
    """A sorted run of rows, as in an LSM tree. Taking a row only marks it."""

    def __init__(self, rows: Rows, in_memory: bool) -> None:
        self.rows = rows
        self.in_memory = in_memory
        self.held = np.ones(len(rows.ids), bool)
        self._summarize()

    def find(self, ids: Array) -> Array:
        starts = np.searchsorted(self.rows.ids, ids)
        lengths = np.searchsorted(self.rows.ids, ids, "right") - starts
        indices = np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
        found: Array = indices[self.held[indices]]
        return found

    def due(self, stamp: int) -> Array:
        return np.flatnonzero(self.held & (self.rows.stamps <= stamp))

    def take(self, indices: Array) -> Rows:
        self.held[indices] = False
        self._summarize()
        return self.rows.at(indices)

    def _summarize(self) -> None:
        self.count = int(np.count_nonzero(self.held))
        self.first_stamp = int(self.rows.stamps.min(where=self.held, initial=NEVER))
        self.first_time = int(microseconds(self.rows.table).min(where=self.held, initial=NEVER))


class Shelf:
    def __init__(self, folder: Path | None = None) -> None:
        """The files have no name in the `folder`, so not even a kill leaves them behind."""
        self._folder = folder
        self._runs: list[_Run] = []

    @property
    def first_stamp(self) -> int:
        return min((run.first_stamp for run in self._runs), default=NEVER)

    @property
    def first_time(self) -> int:
        return min((run.first_time for run in self._runs), default=NEVER)

    def put(self, rows: Rows | None) -> None:
        if rows is not None and len(rows.ids):
            self._runs.append(_Run(_sorted(rows), in_memory=True))
        loose = [run for run in self._runs if run.in_memory or run.count < len(run.held) / 16]
        size = sum(run.rows.table.get_total_buffer_size() for run in loose)
        if len(loose) <= _MOST_RUNS_IN_MEMORY and size <= 2 * _BYTES_IN_MEMORY:
            return
        merged = Rows.joined(run.rows.where(run.held) for run in loose)
        assert merged is not None
        merged = _sorted(merged)
        in_memory = merged.table.nbytes <= _BYTES_IN_MEMORY
        run = _Run(merged if in_memory else self._mapped(merged), in_memory)
        self._runs = [*(other for other in self._runs if other not in loose), run]

    def holds(self, ids: Array) -> Array:
        """For each id, whether its episode has a row here."""
        wanted = np.unique(ids)
        found = [run.rows.ids[run.find(wanted)] for run in self._runs]
        return np.isin(ids, np.concatenate([ids[:0], *found]))

    def take(self, ids: Array) -> Rows | None:
        """Removes the rows of these episodes. The ids are in order, and none comes twice."""
        return self._take([(run, run.find(ids)) for run in self._runs])

    def take_due(self, stamp: int) -> Iterator[Rows]:
        """Removes the rows with a stamp up to this one, a few at a time."""
        for run in [run for run in self._runs if run.first_stamp <= stamp]:
            if rows := self._take([(run, run.due(stamp))]):
                yield rows

    def drop(self, stamp: int) -> None:
        for _ in self.take_due(stamp):
            pass

    def due(self, stamp: int, most_rows: int) -> Array:
        """The ids of rows with a stamp up to this one. If there are too many, those that have been due the longest."""
        found = np.zeros(0, np.uint64)
        for run in sorted(self._runs, key=lambda run: run.first_stamp):
            if run.first_stamp > stamp or len(found) >= most_rows:
                break
            found = np.append(found, run.rows.ids[run.due(stamp)])
        return found

    def tables(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        return (run.rows.table.select(columns).filter(run.held) for run in self._runs)

    def _take(self, found: list[tuple[_Run, Array]]) -> Rows | None:
        rows = Rows.joined(run.take(indices) for run, indices in found if len(indices))
        self._runs = [run for run in self._runs if run.count]
        return rows

    def _mapped(self, rows: Rows) -> Rows:
        table = rows.table.append_column("_id", pa.array(rows.ids)).append_column("_stamp", pa.array(rows.stamps))
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                with pa.ipc.new_file(file, table.schema) as writer:
                    writer.write_table(table)
                file.flush()
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise ActserveError(f"cannot write to {folder}: {error.strerror}") from None
        table = pa.ipc.open_file(pa.py_buffer(mapping)).read_all()
        return Rows(table.drop_columns(["_id", "_stamp"]), table["_id"].to_numpy(), table["_stamp"].to_numpy())


def _sorted(rows: Rows) -> Rows:
    return rows.at(np.argsort(rows.ids, kind="stable"))
