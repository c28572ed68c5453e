"""The options of the commands that read a decision log. No variable sets them: ACTSERVE_DECISIONS is for `serve`."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter, Token

from actserve_cli.options import FLAG_ONLY
from actserve_policy.durations import parse_duration


def _time(_: Any, tokens: Sequence[Token]) -> datetime:
    text = tokens[0].value.strip()
    try:
        ago = parse_duration(text)
        time = datetime.fromisoformat(text) if ago is None else datetime.now(UTC) - timedelta(seconds=ago)
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        if not 1970 <= time.year < 9999:
            raise OverflowError
    except (ValueError, OverflowError):
        raise ValueError(
            "a time such as 2026-03-01 or 2026-03-01T14:30 is needed, or an age: 90s, 30m, 2h, 7d"
        ) from None
    return time


def _duration(_: Any, tokens: Sequence[Token]) -> float:
    seconds = parse_duration(tokens[0].value)
    if seconds is None:
        raise ValueError("a number with a unit is needed: 90s, 30m, 24h or 7d")
    return seconds


DURATION = Parameter(converter=_duration, n_tokens=1, metavar="TIME", allow_config=False)
TIME = Parameter(converter=_time, n_tokens=1, metavar="TIME", allow_config=False)
Decisions: TypeAlias = Annotated[
    str | None,
    FLAG_ONLY,
    Parameter(help="Use real traffic, from this decision log: the folder or bucket that serve --decisions writes."),
]
Since: TypeAlias = Annotated[
    datetime | None,
    TIME,
    Parameter(help="Read the log from this time on: as 2026-03-01T14:30, in UTC unless it says, or an age such as 2h."),
]
By: TypeAlias = Annotated[
    str | None,
    FLAG_ONLY,
    Parameter(
        metavar="FIELD",
        help="Also give the figures for each value of this entry of the observation, at an episode's first step.",
    ),
]
SparseRewards: TypeAlias = Annotated[
    bool,
    FLAG_ONLY,
    Parameter(
        help="For this command alone, a step with no reward earned 0, as after: actserve rewards NAME --missing 0."
    ),
]
