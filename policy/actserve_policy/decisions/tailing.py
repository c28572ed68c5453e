"""The rows of a log as servers write them, each once, whatever is merged meanwhile. Imported ones are passed over.

Files do not arrive in the order of their times: clocks differ, and a server that cannot reach the log stores its files
late. So the last seconds are listed at each poll, and the last hours and the last day less often. Each of the three
waits in proportion to the entries that it last listed, which bounds the average cost of a poll.
"""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.erasures import ID_COLUMNS
from actserve_policy.decisions.keys import HOUR, Kind, LogFile, hour_of, hours
from actserve_policy.decisions.pieces import Piece, open_piece, read_footer
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, in_microseconds, microseconds
from actserve_policy.decisions.records import ORIGIN_COLUMN, without_imported
from actserve_policy.decisions.sources import Seen

LOOK_BACK = timedelta(hours=26)
"""A file that is stored later than this, by the times of the others, is missed."""
_ROWS_PER_POLL = 2**17
_BYTES_PER_POLL = 2**26
_FILES_PER_POLL = 512
_FILES_AT_ONCE = 32
_MERGED_FILES_AT_ONCE = 2
_LONGEST_BACKLOG = 4096
_NO_LIMIT = 2**63 - 1


@dataclass
class _Look:
    """A listing of the last `span`, with a rate limit. It may run again once its `debt` is down to 0."""

    span: timedelta
    allowance: int
    """The entries that it may list for each poll, or for each second if polls are rarer."""
    cost: int = 0
    debt: float = 0


class LogTail:
    def __init__(self, log: DecisionLog, kind: Kind, columns: Sequence[str], since: int) -> None:
        """`columns` must hold `time`. Times are microseconds since 1970, and no row before `since` is given."""
        self._log = log
        self._kind = kind
        self._columns = list(columns)
        self._id_columns = [name for name in ID_COLUMNS[kind] if name not in columns]
        self._read_columns = list(dict.fromkeys([*columns, *self._id_columns, ORIGIN_COLUMN[kind]]))
        self._since = from_microseconds(since)
        entries = 250 if log.blobs.remote else 1000
        self._looks = [_Look(timedelta(seconds=30), 4 * entries), _Look(2 * HOUR, entries), _Look(LOOK_BACK, entries)]
        self._looked_at = time.monotonic()
        self._seen: defaultdict[datetime, Seen] = defaultdict(Seen)
        self._oldest_hour = hour_of(self._since)
        """What was seen of earlier hours is forgotten, so they are never listed again."""
        self._newest_file = self._since
        self._unlisted: datetime | None = self._since
        """From when on the files are known to need a listing."""
        self._backlog: deque[LogFile] = deque()
        self._gone: set[LogFile] = set()
        """The last files that were listed but missing. One that is listed again, like a broken link, was not merged."""
        self._held: pa.Table | None = None
        """Rows that are read and not given yet, oldest first."""
        self._last_start = since
        """The first row of the file that was read last."""
        self.caught_up = False
        """Whether the last poll left nothing, up to its `until`."""
        self.position = since
        """The time up to which the log has been read, by the log's own times."""

    def poll(self, until: int | None = None) -> pa.Table | None:
        """A bounded number of new rows, roughly oldest first. Those after `until` are left for later."""
        until = _NO_LIMIT if until is None else until
        looked = not self._has_files(until) and not self._due(until)
        if looked:
            self._look()
        self._read(until)
        rows = self._give(until)
        more_to_list = self._unlisted is not None and not self._backlog
        self.caught_up = looked and not (more_to_list or self._has_files(until) or self._due(until))
        return rows

    def _has_files(self, until: int) -> bool:
        """A name tells only when a file's rows end, so files are read until one of them starts after `until`."""
        return bool(self._backlog) and min(in_microseconds(self._backlog[0].time), self._last_start) <= until

    def _due(self, until: int) -> int:
        return 0 if self._held is None else int(np.searchsorted(microseconds(self._held), until, "right"))

    def _look(self) -> None:
        """Makes the widest listing that its rate limit allows."""
        now = time.monotonic()
        for look in self._looks:
            look.debt -= look.allowance * max(1, now - self._looked_at)
        self._looked_at = now
        paid = [look for look in self._looks if look.debt <= 0]
        if not paid and (self._unlisted is None or self._backlog):
            return
        widest = (paid or self._looks[:1])[-1]
        # One file from a clock that is far ahead must not hide all the others.
        front = min(self._newest_file, datetime.now(UTC))
        start = min(front - widest.span, self._unlisted or front)
        listed = self._log.blobs.listed
        self._list(max(start, self._since, self._oldest_hour))
        widest.cost = self._log.blobs.listed - listed
        for look in self._looks[: self._looks.index(widest) + 1]:
            look.debt = look.cost
        needed = [front - LOOK_BACK, self._unlisted or front, *(file.time for file in islice(self._backlog, 1))]
        self._oldest_hour = max(self._oldest_hour, hour_of(min(needed)))
        for hour in [hour for hour in self._seen if hour < self._oldest_hour]:
            del self._seen[hour]

    def _list(self, start: datetime) -> None:
        new: set[LogFile] = set()
        unlisted = None
        for hour in hours(self._log.blobs, self._log.name, self._kind, start):
            unseen = hour._replace(entries=self._seen[hour.start].unseen(hour.entries))
            new.update(file for file in unseen.files() if file.time >= self._since)
            if len(new) >= _LONGEST_BACKLOG:
                unlisted = hour.start + HOUR
                break
        self._unlisted = unlisted
        self._backlog = deque(sorted(new.union(self._backlog)))

    def _read(self, until: int) -> None:
        """If the log fails in the middle, what was read until then is kept for the next poll."""
        tables: list[pa.Table] = []
        rows = self._due(until)
        size = 0
        try:
            for _ in range(_FILES_PER_POLL // _FILES_AT_ONCE):
                if not self._has_files(until) or rows >= _ROWS_PER_POLL or size >= _BYTES_PER_POLL:
                    break
                for table in self._read_next_files():
                    tables.append(table)
                    rows += len(table)
                    size += table.get_total_buffer_size()
        finally:
            if any(map(len, tables)):
                held = pa.concat_tables(tables if self._held is None else [self._held, *tables])
                self._held = held.sort_by("time").combine_chunks()

    def _read_next_files(self) -> list[pa.Table]:
        merged = bool(self._backlog[0].generation)
        alike = takewhile(lambda file: bool(file.generation) == merged, self._backlog)
        files = list(islice(alike, _MERGED_FILES_AT_ONCE if merged else _FILES_AT_ONCE))
        opened = list(self._log.each(self._open, [file for file in files if self._has_new_rows(file)]))
        for _, piece in opened:
            if piece:
                self._log.check_spaces(piece, self._columns)
        for _ in files:
            self._newest_file = max(self._newest_file, self._backlog.popleft().time)
        tables = [self._new_rows(piece) for _, piece in opened if piece]
        for file in files:
            if file.generation:
                self._seen[file.hour].add([file.name])
        gone = {file for file, piece in opened if piece is None}
        if gone - self._gone:
            self._gone = gone
            self._unlisted = min(min(gone).hour, self._unlisted or min(gone).hour)
            self._backlog.clear()
        return tables

    def _has_new_rows(self, file: LogFile) -> bool:
        """Most merged files that a follower meets hold only what it has read."""
        seen = self._seen[file.hour]
        if not seen:
            return True
        if not file.generation:
            return bool(seen.unseen([file.name]))
        footer = read_footer(self._log.blobs, file)
        return footer is None or bool(seen.unseen(footer.sources.rows))

    def _open(self, file: LogFile) -> Piece | None:
        return open_piece(self._log.blobs, file, self._read_columns, self._id_columns)

    def _new_rows(self, piece: Piece) -> pa.Table:
        table = without_imported(piece.unseen(self._seen[piece.file.hour]).table)
        times = microseconds(table)
        self._last_start = int(times.min()) if len(times) else self._last_start
        wanted = times >= in_microseconds(self._since)
        return table if wanted.all() else table.filter(wanted)

    def _give(self, until: int) -> pa.Table | None:
        count = min(self._due(until), _ROWS_PER_POLL)
        if self._held is None or not count:
            return None
        self._log.erasures.refresh()
        rows = self._held[:count]
        self._held = self._held[count:] if count < len(self._held) else None
        self.position = max(self.position, int(microseconds(rows)[-1]))
        rows = self._log.erasures.applied(rows).select(self._columns)
        return rows if len(rows) else None
