"""What the core needs of a protocol, for each kind of request that asks for actions."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from actserve_policy.query import Decisions, Query
from actserve_server.core.served import Served

Request = TypeVar("Request")
Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Extent:
    """How much work a request asks for. It is read before the request is checked, to reserve memory."""

    rows: int
    greedy: bool
    """Whether it wants neither a draw nor details."""


ONE_ROW = {greedy: Extent(rows=1, greedy=greedy) for greedy in (False, True)}


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Codec(Generic[Request]):
    state: Callable[[Request], bytes | None]
    """The request's first state that is not empty, which pins the version."""
    extent: Callable[[Served, Request], Extent]
    decode: Callable[[Served, Request], Query]
    decode_columns: Callable[[Served, list[Request]], Query] | None = None
    """Reads several requests field by field, so that each check runs once for all. It raises if they are not alike."""
    encode: Callable[[Served, list[Request], Decisions], list[bytes]]
    """A reply for each of the requests that were decoded together."""


class Unlike(Exception):
    """Requests cannot be decoded together, as they differ in a setting that applies to a whole query."""


def same(values: Iterable[Value]) -> Value:
    """The value that all requests share. Raises `Unlike` if they differ."""
    distinct = set(values)
    if len(distinct) != 1:
        raise Unlike
    return distinct.pop()
