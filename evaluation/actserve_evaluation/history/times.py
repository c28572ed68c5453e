"""A column of times, as microseconds since 1970. A time with no zone is in UTC."""

import contextlib
import time
import warnings
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from actserve_evaluation.history.cells import Cells
from actserve_policy.decisions.reading import in_microseconds
from actserve_policy.decisions.records import TIME_TYPE
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

_DAY_AND_MONTH = r"^(?P<first>[0-9]{1,2})[./-](?P<second>[0-9]{1,2})[./-][0-9]{2}"
_NO_DATE = datetime(1, 1, 1)
_EARLIEST = 10**14  # 1973. A smaller number is a count of something else, such as days or steps
_FURTHEST_AHEAD = 86_400 * 10**6  # local times, taken for UTC


class DateOrder:
    """Finds whether dates such as 01/02/2026 have the day first, from the column's other dates."""

    def __init__(self) -> None:
        self._day_first: InvalidInput | None = None
        self._month_first = False
        self._doubt: InvalidInput | None = None

    def note(self, cells: Cells) -> None:
        if not cells.are_text:
            return
        parts = pc.extract_regex(cells.values, _DAY_AND_MONTH).flatten()
        first, second = (part.cast(pa.int64()).fill_null(0).to_numpy() for part in parts)
        advice = "save the column as 2026-03-01 14:30"
        if (first > 12).any() and not self._day_first:
            self._day_first = cells.problem(int(np.argmax(first > 12)), f"other dates have the month first: {advice}")
        self._month_first |= bool((second > 12).any())
        if (first != second).any() and not self._doubt:
            self._doubt = cells.problem(int(np.argmax(first != second)), f"no date shows which is the month: {advice}")

    def day_first(self) -> bool:
        if self._day_first and self._month_first:
            raise self._day_first
        if self._doubt and not (self._day_first or self._month_first):
            raise self._doubt
        return self._day_first is not None


def read_times(cells: Cells, mark: str, day_first: bool) -> Array:
    times = _times(cells, mark, day_first)
    cells.check(times >= _EARLIEST, "a time such as 2026-03-01 14:30 is needed, or the seconds since 1970")
    cells.check(times <= time.time_ns() // 1000 + _FURTHEST_AHEAD, "that is in the future")
    return times


def _times(cells: Cells, mark: str, day_first: bool) -> Array:
    """Microseconds since 1970, or 0 for a cell that holds no time."""
    values = cells.values
    is_date = pa.types.is_timestamp(values.type) or pa.types.is_date(values.type)
    for kind in (TIME_TYPE, pa.timestamp("us")) if is_date or cells.are_text else ():
        with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601 is read much faster
            times: Array = values.cast(kind, safe=False).cast(pa.int64()).fill_null(0).to_numpy()
            return times
    if cells.are_text and not pc.all(pc.match_substring_regex(values, r"^[0-9]{9,}([.,][0-9]*)?$")).as_py():
        return cells.each_text(lambda text: _parsed(text, day_first), np.int64)
    counts = np.nan_to_num(cells.numbers(mark)).clip(0, 4e18)
    # Since 1973, seconds, milliseconds, microseconds and nanoseconds have had different numbers of digits.
    scales = np.array([1e6, 1e3, 1, 1e-3])[np.searchsorted([1e11, 1e14, 1e17], counts, "right")]
    return np.asarray(np.rint(counts * scales), np.int64)


def _parsed(text: str, day_first: bool) -> int:
    try:
        parsed = datetime.fromisoformat(text.replace(" UTC", "Z"))
    except ValueError:
        try:
            with warnings.catch_warnings(action="error"):  # dateutil only warns of an unknown zone
                parsed = parser.parse(text, default=_NO_DATE, dayfirst=day_first and not text[:4].isdigit())
        except (ValueError, OverflowError, Warning):
            return 0
    return in_microseconds(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
