"""The failures that a user can act on. Each message stands alone, with no traceback."""

import reprlib
from collections.abc import Sequence

from pydantic import ValidationError

_SHORT = reprlib.Repr()
_SHORT.maxstring = 70
_SHORT.maxother = 70


class ActserveError(Exception):
    """Any failure that actserve explains in its message."""


class InvalidInput(ActserveError, ValueError):
    """A call, a setting or a file is wrong. A retry will not help."""


class NotFound(ActserveError, LookupError):
    """There is no such policy or version."""


class BrokenBundle(ActserveError):
    """A bundle or a release is incomplete, damaged, too new, or would not answer as it was trained to."""


class TooNew(BrokenBundle):
    """A file was written by a later actserve, in a format that this one cannot read."""


class Unreachable(ActserveError):
    """The store cannot be read or written just now. Its contents may be fine."""


class Incompatible(ActserveError):
    """A version would fail calls that the live one answers."""


class NoDecisionLog(ActserveError):
    """A reward was sent to a policy that has no decision log."""


def brief(value: object) -> str:
    """A caller's value, short enough for a message and with control characters escaped."""
    return _SHORT.repr(value)


def listed(names: Sequence[object], most: int = 20) -> str:
    """Names for a message. gRPC drops a status whose text runs to kilobytes, so the list is cut."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + more if names else "none"


def first_problem(error: ValidationError) -> str:
    """One line for a failed validation: where, and what."""
    if error.error_count() > 1000:
        return f"{error.error_count():,} values are wrong"
    problem = error.errors(include_url=False)[0]
    place = ".".join(map(str, problem["loc"]))
    return (f"{place[:100]}: " if place else "") + problem["msg"].removeprefix("Value error, ")
