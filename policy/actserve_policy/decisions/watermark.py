"""How far one kind of row has been read, by the log's own times. Rows of several servers come out of order."""

import time
from typing import NamedTuple

from actserve_policy.spaces import Array

_MINUTE = 60 * 10**6
_REMEMBERED = 10 * _MINUTE
LONGEST_STORING = 2 * _MINUTE
"""A row that comes later than this is from a slow clock or an outage, and does not count towards `disorder`."""


class _Lateness(NamedTuple):
    """How far the latest row of one minute was behind the newest."""

    ordinary: int = 0
    """Among the rows that were within `LONGEST_STORING`."""
    any_row: int = 0


class Watermark:
    """Times are microseconds since 1970."""

    def __init__(self, start: int) -> None:
        self.newest = start
        """The time of the newest row, but never later than now."""
        self._lateness: dict[int, _Lateness] = {}
        """By minute."""

    @property
    def disorder(self) -> int:
        """How long after a newer row an ordinary one may still be stored."""
        return 2 * max((late.ordinary for late in self._lateness.values()), default=0)

    @property
    def complete(self) -> int:
        """The time up to which no more rows are expected, from any server."""
        return self.newest - max((late.any_row for late in self._lateness.values()), default=0)

    def note(self, times: Array, was_caught_up: bool) -> None:
        """The order of a backlog says nothing about that of new rows."""
        behind = self.newest - times
        self.newest = max(self.newest, min(int(times.max()), time.time_ns() // 1000))
        if was_caught_up:
            so_far = self._lateness.get(self.newest // _MINUTE, _Lateness())
            self._lateness[self.newest // _MINUTE] = _Lateness(
                ordinary=int(behind.max(where=behind <= LONGEST_STORING, initial=so_far.ordinary)),
                any_row=int(behind.max(initial=so_far.any_row)),
            )
        oldest = (self.newest - _REMEMBERED) // _MINUTE
        self._lateness = {minute: late for minute, late in self._lateness.items() if minute >= oldest}
