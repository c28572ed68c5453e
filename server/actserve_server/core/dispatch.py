"""Takes a request from any protocol to the version that answers it, within the limits, and counts the outcome."""

import asyncio
import functools
from time import perf_counter
from typing import TYPE_CHECKING

from actserve_server.core.codecs import Codec, Request
from actserve_server.core.limits import Limits, too_late
from actserve_server.core.memory import CALL_BYTES, Hold
from actserve_server.core.merging import PendingCall, answer_together
from actserve_server.core.registry import Registry
from actserve_server.core.routing import Addressed, Asking, Router, StreamVersions, pinned_by
from actserve_server.core.scheduling import Scheduler
from actserve_server.core.served import Served
from actserve_server.core.statuses import Refusal, Status, refusal_for
from actserve_server.metrics.counters import Counters, Series

if TYPE_CHECKING:
    from actserve_server.recording.decisions import DecisionRecorder

_SECONDS_PER_BYTE = 1e-9  # of checking and counting, whatever the model takes
_DEADLINE_SLACK = 0.01  # a caller that resets a call this close to its deadline does so because of it


class Dispatcher:
    """For the event loop alone. A deadline is a time of `perf_counter`, or infinity."""

    def __init__(
        self, registry: Registry, counters: Counters, limits: Limits, threads: int, recorder: "DecisionRecorder | None"
    ) -> None:
        self.registry = registry
        self.keeps_log = recorder is not None
        self.router = Router(registry, limits)
        self._counters = counters
        self._loop = asyncio.get_running_loop()
        self._scheduler = Scheduler(limits, threads, functools.partial(answer_together, recorder=recorder))

    async def answer(
        self,
        method: str,
        codec: Codec[Request],
        request: Request,
        asking: Asking,
        hold: Hold,
        deadline: float,
        stream: StreamVersions | None = None,
    ) -> bytes:
        """The encoded reply. Any failure is counted, and raised as a `Refusal`."""
        started = perf_counter()
        served = None
        try:
            choice = pinned_by(state, asking) if (state := codec.state(request)) else asking
            route = self.router.find(choice, stream) or await self.router.fetch(choice, stream, deadline)
            served, chosen_by, in_force = route
            if started >= deadline:
                raise too_late()
            rows, greedy = codec.extent(served, request)
            seconds = rows * served.row_seconds + (hold.size - CALL_BYTES) * _SECONDS_PER_BYTE
            hold.add(served.bytes_for(rows, greedy))
            origin = (asking.episode_key, asking.evaluation, chosen_by, in_force) if self.keeps_log else None
            call = PendingCall(codec, request, self._loop.create_future(), origin)
            reply = await self._scheduler.submit(served, call, rows, seconds, hold, deadline)
        except Exception as error:
            raise self.refuse(method, error, served) from None
        except asyncio.CancelledError:
            self.count_cancelled(method, deadline, served)
            raise
        served.counters.seconds[method].append(perf_counter() - started)
        return reply

    async def version(self, method: str, choice: Addressed, deadline: float) -> Served:
        """For a call that only asks about a version. It fails as `answer` does."""
        started = perf_counter()
        try:
            served, _, _ = self.router.find(choice, None) or await self.router.fetch(choice, None, deadline)
        except Exception as error:
            raise self.refuse(method, error) from None
        except asyncio.CancelledError:
            self.count_cancelled(method, deadline)
            raise
        served.counters.seconds[method].append(perf_counter() - started)
        return served

    def refuse(self, method: str, error: Exception, served: Served | None = None) -> Refusal:
        """The refusal for a failure, which is counted once however many handlers pass it on."""
        refusal = refusal_for(error)
        error.__traceback__ = error.__context__ = None  # their frames hold the request, in a cycle
        if not refusal.counted:
            refusal.counted = True
            self.count(method, refusal.status, served)
        return refusal

    def count_cancelled(self, method: str, deadline: float, served: Served | None = None) -> None:
        in_time = perf_counter() < deadline - _DEADLINE_SLACK
        self.count(method, Status.CANCELLED if in_time else Status.DEADLINE_EXCEEDED, served)

    def count(self, method: str, status: Status, served: Served | None = None) -> None:
        if served:
            served.counters.add("calls", (method, status.name))
        else:
            self._counters.add(Series("calls", labels=(method, status.name)))
