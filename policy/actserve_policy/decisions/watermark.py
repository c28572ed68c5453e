"""How far one kind of row has been read, by the log's own times. Rows of several servers come out of order."""

import time

from actserve_policy.spaces import Array

_MINUTE = 60 * 10**6
_REMEMBERED = 10 * _MINUTE
LONGEST_STORING = 2 * _MINUTE
"""A row that comes later than this is from a slow clock or an outage, and the other rows do not wait for its like."""


class Watermark:
    """Times are microseconds since 1970."""

    def __init__(self, start: int) -> None:
        self.newest = start
        """The time of the newest row, but never later than now."""
        self._lateness: dict[int, tuple[int, int]] = {}
        """For each minute, how far the latest row was behind: of those that were slow to be stored, and of all."""

    @property
    def disorder(self) -> int:
        """How long after a newer row an ordinary one may still be stored."""
        return 2 * max((stored for stored, _ in self._lateness.values()), default=0)

    @property
    def complete(self) -> int:
        """The time up to which no more rows are expected, from any server."""
        return self.newest - max((any_row for _, any_row in self._lateness.values()), default=0)

    def note(self, times: Array, was_caught_up: bool) -> None:
        """The order of a backlog says nothing about that of new rows."""
        behind = self.newest - times
        self.newest = max(self.newest, min(int(times.max()), time.time_ns() // 1000))
        if was_caught_up:
            stored, any_row = self._lateness.get(self.newest // _MINUTE, (0, 0))
            stored = int(behind.max(where=behind <= LONGEST_STORING, initial=stored))
            self._lateness[self.newest // _MINUTE] = stored, int(behind.max(initial=any_row))
        oldest = (self.newest - _REMEMBERED) // _MINUTE
        self._lateness = {minute: late for minute, late in self._lateness.items() if minute >= oldest}
