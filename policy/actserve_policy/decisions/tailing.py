"""The rows of a log as they arrive, each once."""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta

import pyarrow as pa

from actserve_policy.decisions.keys import Kind, LogFile
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, grouped, in_microseconds, microseconds

_LOOK_BACK = timedelta(hours=2)


class LogTail:
    def __init__(self, log: DecisionLog, kind: Kind, columns: Sequence[str], since: int) -> None:
        """`columns` must hold `time`. Times are microseconds since 1970, and no row before `since` is given."""
        self._log = log
        self._kind = kind
        self._columns = columns
        self._since = since
        self._seen: set[LogFile] = set()
        self.caught_up = False
        """Whether the last poll left nothing, up to its `until`."""
        self.position = since
        """The time up to which the log has been read, by the log's own times."""

    def poll(self, until: int | None = None) -> pa.Table | None:
        """A bounded number of new rows, roughly oldest first. Files with only rows after `until` are left for later."""
        start = max(from_microseconds(self.position) - _LOOK_BACK, from_microseconds(self._since))
        files = [file for file in self._log.files(self._kind, start) if file not in self._seen]
        tables = []
        with closing(self._log.read(files, {self._kind: self._columns})) as read:
            group = next(grouped(read), {})
        for file, table in group.items():
            times = microseconds(table)
            if until is None or times.min() <= until:
                self._seen.add(file)
                self.position = max(self.position, in_microseconds(file.time))
                tables.append(table.filter(times >= self._since))
        self.caught_up = len(tables) < len(group) or len(group) == len(files)
        return pa.concat_tables(tables).combine_chunks() if any(map(len, tables)) else None
