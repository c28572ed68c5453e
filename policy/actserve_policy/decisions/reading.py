"""One policy's rows in a decision log, each once however its files are merged. A caller's retry is a row of its own."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from itertools import groupby, islice
from typing import TypeAlias, TypeVar

import pyarrow as pa

from actserve_policy.cores import usable_cores
from actserve_policy.decisions.erasures import ID_COLUMNS, Erasures
from actserve_policy.decisions.keys import HOUR, Hour, Kind, LogFile, hour_of, hours, hours_among
from actserve_policy.decisions.pieces import TEXTS, Piece, Spaces, open_piece, place_of
from actserve_policy.decisions.records import ORIGIN_COLUMN, without_imported
from actserve_policy.decisions.sources import Seen
from actserve_policy.errors import InvalidInput, NotFound, listed
from actserve_policy.signature import same_spaces
from actserve_policy.spaces import Array
from actserve_policy.store.blobs import open_blobs
from actserve_policy.store.names import check_name, names_among

CLOCK_SKEW = timedelta(minutes=5)
"""How far the clocks of servers may differ without a reader missing a part of an episode."""
FILE_HOUR = "file_hour"
"""A column that `read` can add: the hour of each row's file, counted from 1970."""
_BATCH_ROWS = 2**17
_BATCH_BYTES = 2**26
_BATCH_FILES = 512
_REQUESTS_AT_ONCE = 32
_MERGED_REQUESTS_AT_ONCE = 4
_MOST_THREADS = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHAPED_BY_SPACES = {"observation", "mask", "action", "unclipped_action"}

T = TypeVar("T")
R = TypeVar("R")
Opener: TypeAlias = Callable[[LogFile], Piece | None]
Opened: TypeAlias = tuple[LogFile, Piece | None]


class DecisionLog:
    def __init__(self, location: str | os.PathLike[str], name: str) -> None:
        """`location` is what the server was given as its `decisions`: a folder, or a bucket."""
        self.blobs = open_blobs(location)
        self.name = check_name(name)
        self.erasures = Erasures(self.blobs, self.name)

    def has_decisions(self) -> bool:
        return bool(hours_among(self.blobs.list(f"{self.name}/decisions/")))

    def check_exists(self) -> None:
        if not self.has_decisions():
            logged = [name for name in names_among(self.blobs.list("")) if self.blobs.list(f"{name}/decisions/")]
            others = f"it has those of {listed(logged)}" if logged else "is it what the server writes its decisions to?"
            raise NotFound(f"{self.blobs.location} has no decisions of {self.name}; {others}")

    @cached_property
    def spaces(self) -> Spaces:
        """Of observations and actions, in the newest file."""
        return next(self._newest_pieces([])).spaces

    def newest(self, columns: Sequence[str]) -> tuple[pa.Table, Spaces]:
        """The rows of the newest file of decisions that has any from a server, and its spaces."""
        self.erasures.refresh()
        pieces = self._newest_pieces(self._with_ids("decisions", [*columns, ORIGIN_COLUMN["decisions"]]))
        tables = ((self.erasures.applied(without_imported(piece.table)), piece.spaces) for piece in pieces)
        return next((table.select(columns), spaces) for table, spaces in tables if len(table))

    def files(self, kind: Kind, since: datetime | None = None) -> Iterator[LogFile]:
        """Oldest first. They hold every row from `since` on, and some earlier ones."""
        for hour in hours(self.blobs, self.name, kind, since):
            yield from (file for file in hour.files() if since is None or file.time >= since)

    def newest_first(self, kind: Kind, before: datetime | None = None) -> Iterator[LogFile]:
        """The files of the hours that began by then. An hour is listed only once it is reached."""
        for start in reversed(hours_among(self.blobs.list(f"{self.name}/{kind}/"))):
            if before is None or start <= hour_of(before):
                yield from reversed(Hour.listed(self.blobs, self.name, kind, start).files())

    def batches(
        self, kind: Kind, columns: Sequence[str], since: datetime | None = None, *, coded: bool = False
    ) -> Iterator[pa.Table]:
        """The rows from `since` on, many files to a table, in the order of the files. `since` needs `time`.

        With `coded`, text comes as dictionary arrays, which is far quicker where it repeats.
        """
        for batch in self.read(kind, self.files(kind, since), columns, coded=coded):
            yield batch if since is None else batch.filter(microseconds(batch) >= in_microseconds(since))

    def read(
        self, kind: Kind, files: Iterable[LogFile], columns: Sequence[str], *, coded: bool = False
    ) -> Iterator[pa.Table]:
        """As `batches`, of files that come hour by hour. For one that has gone, those that replaced it are read."""
        self.erasures.refresh()
        has_erasures = bool(self.erasures.records)
        wanted = self._with_ids(kind, [name for name in columns if name != FILE_HOUR])
        coded_columns = TEXTS[kind].intersection(wanted) if coded else set(wanted) - set(columns)
        opener = partial(open_piece, self.blobs, columns=wanted, coded=coded_columns)
        pieces = self._each_source_once(self.each(opener, files), opener)
        checked = (self.check_spaces(piece, columns) for piece in pieces)
        for batch in _batched(_with_hour(piece) if FILE_HOUR in columns else piece.table for piece in checked):
            if has_erasures:
                batch = self.erasures.applied(batch)
            if len(batch):
                yield batch.select(columns)

    def each(
        self, opener: Opener, files: Iterable[LogFile], requests: int = _REQUESTS_AT_ONCE
    ) -> Generator[Opened, None, None]:
        """Opens several files at once, and fewer of the merged ones, which are large."""
        for merged, alike in groupby(files, key=lambda file: bool(file.generation)):
            threads = (_MERGED_REQUESTS_AT_ONCE if merged else requests) if self.blobs.remote else None
            yield from mapped_ahead(lambda file: (file, opener(file)), alike, threads)

    def check_spaces(self, piece: Piece, columns: Collection[str]) -> Piece:
        if _SHAPED_BY_SPACES.intersection(columns) and not same_spaces(piece.spaces, self.spaces):
            raise InvalidInput(
                f"{place_of(self.blobs, piece.file)} is from an earlier policy named {self.name}, which had other"
                " spaces: read from a later time on, or move that policy's files away"
            )
        return piece

    def _with_ids(self, kind: Kind, columns: Sequence[str]) -> list[str]:
        return list(dict.fromkeys([*columns, *(ID_COLUMNS[kind] if self.erasures.records else ())]))

    def _newest_pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        """Raises once there are no more."""
        self.check_exists()
        opener = partial(open_piece, self.blobs, columns=columns)
        yield from self._each_source_once(((file, opener(file)) for file in self.newest_first("decisions")), opener)
        raise NotFound(f"{self.blobs.location} has no decisions of {self.name} from a server")

    def _each_source_once(self, opened: Iterable[Opened], opener: Opener) -> Iterator[Piece]:
        for _, of_hour in groupby(opened, key=lambda pair: pair[0].hour):
            seen = Seen()
            for piece in self._with_replacements(of_hour, opener):
                yield piece.unseen(seen)

    def _with_replacements(self, of_hour: Iterator[Opened], opener: Opener) -> Iterator[Piece]:
        """When a file has gone, the hour is listed again, and its new merged files are read next."""
        tried: set[LogFile] = set()
        listed_again: set[LogFile] | None = None
        waiting: deque[LogFile] = deque()
        while True:
            if waiting:
                file = waiting.popleft()
                piece = opener(file)
            elif opened := next(of_hour, None):
                file, piece = opened
            else:
                return
            tried.add(file)
            if piece:
                yield piece
            elif listed_again is None or file in listed_again:  # otherwise that listing had its replacement
                listed_again = set(Hour.listed(self.blobs, self.name, file.kind, file.hour).files())
                waiting = deque(sorted(other for other in listed_again - tried if other.generation))


def mapped_ahead(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """`map` on threads. Unlike an executor's own, it stays only a few items ahead of the caller."""
    threads = threads or math.ceil(min(usable_cores(), _MOST_THREADS))
    waiting = iter(items)
    with ThreadPoolExecutor(threads, "log") as pool:
        ahead = deque(pool.submit(work, item) for item in islice(waiting, 2 * threads))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(pool.submit(work, item) for item in islice(waiting, 1))


def _with_hour(piece: Piece) -> pa.Table:
    return piece.table.append_column(FILE_HOUR, pa.repeat((piece.file.hour - _EPOCH) // HOUR, len(piece.table)))


def _batched(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins small tables, as each table has a fixed cost to work on."""
    group = []
    rows = 0
    size = 0
    for table in tables:
        group.append(table)
        rows += len(table)
        size += table.get_total_buffer_size()
        if rows >= _BATCH_ROWS or size >= _BATCH_BYTES or len(group) >= _BATCH_FILES:
            yield pa.concat_tables(group).combine_chunks()
            group.clear()
            rows = 0
            size = 0
    if group:
        yield pa.concat_tables(group).combine_chunks()


def microseconds(table: pa.Table) -> Array:
    """Each row's time, since 1970."""
    times: Array = table["time"].cast(pa.int64()).to_numpy()
    return times


def in_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def from_microseconds(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(time))
