"""One policy's files in a decision log, as they were written: a retry is still there twice."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import islice
from typing import TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from actserve_policy.cores import usable_cores
from actserve_policy.decisions.keys import Kind, LogFile, hour_folder, parse_hour
from actserve_policy.decisions.records import ADDED_COLUMNS, spaces_of
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound, listed
from actserve_policy.spaces import ActionSpace, Array, Space
from actserve_policy.store.blobs import open_blobs
from actserve_policy.store.names import check_name, names_among

MAX_FILE_BYTES = 2**30
CLOCK_SKEW = timedelta(minutes=5)
"""How far the clocks of servers may differ, or a file be stored after its time, without a reader missing rows."""
_BATCH_ROWS, _BATCH_BYTES, _BATCH_FILES = 2**17, 2**26, 512
_REQUESTS_AT_ONCE, _MOST_THREADS = 32, 4
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TEXTS = {"episode_id", "episode_key", "digest", "chosen_by"}
_SHAPED_BY_SPACES = {"observation", "mask", "action", "unclipped_action"}

T = TypeVar("T")
R = TypeVar("R")


class DecisionLog:
    def __init__(self, location: str | os.PathLike[str], name: str) -> None:
        """`location` is what the server was given as its `decisions`: a folder, or a bucket."""
        self.blobs, self.name = open_blobs(location), check_name(name)

    def has_decisions(self) -> bool:
        return bool(self._hours("decisions"))

    def check_exists(self) -> None:
        if not self.has_decisions():
            logged = [name for name in names_among(self.blobs.list("")) if self.blobs.list(f"{name}/decisions/")]
            others = f"it has those of {listed(logged)}" if logged else "is it what the server writes its decisions to?"
            raise NotFound(f"{self.blobs.location} has no decisions of {self.name}; {others}")

    def files(self, kind: Kind, since: datetime | None = None) -> list[LogFile]:
        """Oldest first. They hold every row from `since` on, and a few earlier ones."""
        return sorted(
            file
            for entry in self.entries(kind, since)
            if (file := LogFile.parse(self.name, kind, entry)) and (since is None or file.time >= since)
        )

    def newest_first(self, kind: Kind) -> Iterator[LogFile]:
        """An hour is listed only once it is reached."""
        for hour in reversed(self._hours(kind)):
            entries = sorted(self.blobs.list(f"{self.name}/{kind}/{hour}"), reverse=True)
            yield from filter(None, (LogFile.parse(self.name, kind, entry) for entry in entries))

    def entries(self, kind: Kind, since: datetime | None = None) -> Iterator[str]:
        """The names in the folders of the hours from `since` on, unparsed."""
        for hour in self._hours(kind):
            if since is None or hour >= hour_folder(since):
                yield from self.blobs.list(f"{self.name}/{kind}/{hour}")

    @cached_property
    def spaces(self) -> tuple[Space, ActionSpace]:
        """Of observations and actions, in the newest file."""
        return self.newest([])[1]

    def newest(self, columns: Sequence[str]) -> tuple[pa.Table, tuple[Space, ActionSpace]]:
        """The rows of the newest file of decisions, and its spaces."""
        self.check_exists()
        for file in self.newest_first("decisions"):
            if opened := self._open(file, columns):
                return opened
        raise NotFound(f"{self.blobs.location} has no decisions of {self.name}")

    def read(
        self, files: Iterable[LogFile], columns: Mapping[Kind, Sequence[str]], *, coded: bool = False
    ) -> Generator[tuple[LogFile, pa.Table], None, None]:
        """Each file's rows, in the order given. A file that has expired since it was listed is passed over.

        With `coded`, text comes as dictionary arrays, which is far quicker where it repeats.
        """
        spaces = self.spaces if any(_SHAPED_BY_SPACES.intersection(names) for names in columns.values()) else None
        threads = _REQUESTS_AT_ONCE if self.blobs.remote else None
        for file, opened in mapped_ahead(
            lambda file: (file, self._open(file, columns[file.kind], coded)), files, threads
        ):
            if opened and spaces and opened[1] != spaces:
                raise InvalidInput(
                    f"{self._place(file)} is from an earlier policy named {self.name}, which had other spaces:"
                    " read from a later time on, or move that policy's files away"
                )
            if opened:
                yield file, opened[0]

    def batches(
        self, kind: Kind, columns: Sequence[str], since: datetime | None = None, *, coded: bool = False
    ) -> Iterator[pa.Table]:
        """The rows from `since` on, many files to a table, in the order of the files. `columns` must hold `time`."""
        for group in grouped(self.read(self.files(kind, since), {kind: columns}, coded=coded)):
            batch = pa.concat_tables(group.values()).combine_chunks()
            yield batch if since is None else batch.filter(microseconds(batch) >= in_microseconds(since))

    def _hours(self, kind: Kind) -> list[str]:
        return sorted(filter(parse_hour, self.blobs.list(f"{self.name}/{kind}/")))

    def _open(
        self, file: LogFile, columns: Sequence[str], coded: bool = False
    ) -> tuple[pa.Table, tuple[Space, ActionSpace]] | None:
        try:
            data = self.blobs.get(file.key, MAX_FILE_BYTES)
        except NotFound:
            return None
        try:
            parquet = pq.ParquetFile(
                pa.BufferReader(data),
                read_dictionary=_TEXTS.intersection(columns) if coded else None,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            metadata = parquet.metadata.metadata or {}
            try:
                spaces = _known_spaces(tuple(metadata.items()))
            except BrokenBundle:
                spaces = spaces_of(self._place(file), metadata)  # raises again, and names the file
            table = parquet.read(columns, use_threads=False)
            for name, kind in ADDED_COLUMNS.items():
                if name in columns and name not in table.column_names:
                    table = table.add_column(columns.index(name), name, pa.nulls(len(table), kind))
            if table.num_columns < len(columns):
                raise ValueError(f"it lacks {listed(sorted(set(columns) - set(table.column_names)))}")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise BrokenBundle(
                f"{self._place(file)} is damaged: {str(error).strip()[:200].rstrip('.')}."
                " Restore it, or delete it to do without the episodes that it had a part of"
            ) from None
        return table, spaces

    def _place(self, file: LogFile) -> str:
        return f"{self.blobs.location}/{file.key}"


def mapped_ahead(work: Callable[[T], R], items: Iterable[T], threads: int | None = None) -> Iterator[R]:
    """`map` on threads. Unlike an executor's own, it stays only a few items ahead of the caller."""
    threads, waiting = threads or math.ceil(min(usable_cores(), _MOST_THREADS)), iter(items)
    with ThreadPoolExecutor(threads, "log") as pool:
        ahead = deque(pool.submit(work, item) for item in islice(waiting, 2 * threads))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(pool.submit(work, item) for item in islice(waiting, 1))


@lru_cache(16)
def _known_spaces(metadata: tuple[tuple[bytes, bytes], ...]) -> tuple[Space, ActionSpace]:
    return spaces_of("", dict(metadata))


def grouped(tables: Iterable[tuple[LogFile, pa.Table]]) -> Iterator[dict[LogFile, pa.Table]]:
    """As many files at a time as make working on them efficient."""
    group, rows, size = {}, 0, 0
    for file, table in tables:
        group[file] = table
        rows, size = rows + len(table), size + table.get_total_buffer_size()
        if rows >= _BATCH_ROWS or size >= _BATCH_BYTES or len(group) >= _BATCH_FILES:
            yield group
            group, rows, size = {}, 0, 0
    if group:
        yield group


def microseconds(table: pa.Table) -> Array:
    """Each row's time, since 1970."""
    times: Array = table["time"].cast(pa.int64()).to_numpy()
    return times


def in_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def from_microseconds(time: int) -> datetime:
    return _EPOCH + timedelta(microseconds=int(time))
