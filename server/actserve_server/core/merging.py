"""Dynamic batching: the calls that wait for one version become one query. A bad call fails alone."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeAlias

from actserve_policy.noise import fresh_seeds
from actserve_policy.query import Decisions, Query
from actserve_server.core.codecs import Codec, Request
from actserve_server.core.routes import Origin
from actserve_server.core.served import Served
from actserve_server.core.statuses import Refusal, refusal_for

if TYPE_CHECKING:
    from actserve_server.recording.decisions import DecisionRecorder


@dataclass(slots=True, eq=False)
class PendingCall(Generic[Request]):
    """Any thread may set its `reply` or its `refusal`. `deliver` then passes that to the `future`."""

    codec: Codec[Request]
    request: Request
    future: asyncio.Future[bytes]
    origin: Origin | None = None
    """Set if the call is to be in the decision log."""
    reply: bytes | None = None
    refusal: Refusal | None = None

    def fail(self, error: Exception) -> None:
        self.refusal = refusal_for(error)
        self.origin = None

    def deliver(self) -> None:
        """On the event loop."""
        if not self.future.done():
            if self.reply is None:
                self.future.set_exception(self.refusal or RuntimeError("the call was never answered"))
            else:
                self.future.set_result(self.reply)
        self.reply = None
        self.refusal = None
        del self.request  # it can be large, and the call outlives its memory hold


Calls: TypeAlias = list[PendingCall[Any]]
"""Of any codecs."""


class _Decoded(NamedTuple):
    """Calls of one codec, with the same number of rows each."""

    calls: Calls
    query: Query


def answer_together(served: Served, calls: Calls, recorder: "DecisionRecorder | None") -> None:
    """Gives each call its reply or its refusal. Any thread may run it."""
    by_codec: defaultdict[Codec[Any], Calls] = defaultdict(list)
    for call in calls:
        by_codec[call.codec].append(call)
    by_form: defaultdict[Hashable, list[_Decoded]] = defaultdict(list)
    for codec, alike in by_codec.items():
        for part in _decode(served, codec, alike):
            by_form[part.query.form if len(calls) > 1 else None].append(part)
    for parts in by_form.values():
        _answer(served, parts, recorder)


def _decode(served: Served, codec: Codec[Any], calls: Calls) -> list[_Decoded]:
    if codec.decode_columns and len(calls) > 1:
        with contextlib.suppress(Exception):  # decoded one by one below, each call gets its own error
            return [_Decoded(calls, codec.decode_columns(served, [call.request for call in calls]))]
    parts = []
    for call in calls:
        try:
            parts.append(_Decoded([call], codec.decode(served, call.request)))
        except Exception as error:
            call.fail(error)
    return parts


def _answer(served: Served, parts: list[_Decoded], recorder: "DecisionRecorder | None") -> None:
    calls = [call for part in parts for call in part.calls]
    try:
        query = Query.merged([part.query for part in parts])
        if recorder and query.steps is not None and query.seeds is None:
            seeds = fresh_seeds(len(query))  # `act` would draw its own, which the log would not get
            query.seeds = seeds.tolist() if query.single else seeds
        decisions = _decide(served, query, calls)
    except CancelledError:
        return  # every caller has left
    except Exception as error:
        if len(calls) == 1:
            calls[0].fail(error)
        else:  # only the model can tell that an observation makes it overflow, so halve until that one is alone
            answer_together(served, calls[: len(calls) // 2], recorder)
            answer_together(served, calls[len(calls) // 2 :], recorder)
        return
    served.counters.decided(query.observations, decisions.actions, len(calls))
    rows_of_calls: list[int] = []
    start = 0
    for part in parts:
        rows = len(part.query)
        _encode(served, part.calls, decisions if len(parts) == 1 else decisions.rows(slice(start, start + rows)))
        rows_of_calls += [rows // len(part.calls)] * len(part.calls)
        start += rows
    if not query.single:
        served.counters.batches(rows_of_calls)
    if recorder:
        origins = [call.origin for call in calls]
        real = [rows for rows, origin in zip(rows_of_calls, origins, strict=True) if origin and not origin.evaluation]
        served.counters.add("decisions", amount=sum(real))
        recorder.record(served.policy, query, decisions, origins, None if query.single else rows_of_calls)


def _decide(served: Served, query: Query, calls: Calls) -> Decisions:
    query.abandoned = lambda: calls[0].future.done() and all(call.future.done() for call in calls)
    try:
        return served.policy.act(query)
    finally:
        query.abandoned = None  # the log keeps the query, and must not keep the calls with it


def _encode(served: Served, calls: Calls, decisions: Decisions) -> None:
    try:
        replies = calls[0].codec.encode(served, [call.request for call in calls], decisions)
    except Exception as error:
        for call in calls:
            call.fail(error)
    else:
        for call, reply in zip(calls, replies, strict=True):
            call.reply = reply
