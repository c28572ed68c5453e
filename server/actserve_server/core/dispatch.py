"""Takes a request from any protocol to the version that answers it, within the limits, and counts the outcome."""

import asyncio
import functools
from collections.abc import Awaitable
from time import perf_counter
from typing import TYPE_CHECKING

from actserve_server.core.codecs import Codec, Request
from actserve_server.core.limits import Limits, too_late
from actserve_server.core.memory import CALL_BYTES, Hold
from actserve_server.core.merging import PendingCall, answer_together
from actserve_server.core.registry import Registry
from actserve_server.core.routes import Origin, Route
from actserve_server.core.routing import ActionRequest, Router, StreamVersions, VersionRequest
from actserve_server.core.scheduling import Scheduler
from actserve_server.core.served import Served
from actserve_server.core.statuses import Refusal, Status, refusal_for
from actserve_server.metrics.counters import Counters, Series

if TYPE_CHECKING:
    from actserve_server.recording.decisions import DecisionRecorder

_SECONDS_PER_BYTE = 1e-9  # to check and count a request, on top of the model's time
_DEADLINE_SLACK = 0.01  # a call that is reset this close to its deadline has timed out


class Dispatcher:
    """Use it only on the event loop. A deadline is a time of `perf_counter`, or infinity."""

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
        target: ActionRequest,
        hold: Hold,
        deadline: float,
        stream: StreamVersions | None = None,
    ) -> bytes:
        """The encoded reply. Any failure is counted, and raised as a `Refusal`."""
        started = perf_counter()
        served = None
        try:
            route = await self.router.route(target, deadline, stream, codec.state(request))
            served = route.served
            if started >= deadline:
                raise too_late()
            reply = await self._submit(route, codec, request, target, hold, deadline)
        except Exception as error:
            raise self.refuse(method, error, served) from None
        except asyncio.CancelledError:
            self._count_cancelled(method, deadline, served)
            raise
        served.counters.seconds[method].append(perf_counter() - started)
        return reply

    async def version(self, method: str, target: VersionRequest, deadline: float) -> Served:
        """For a call that only asks about a version. It fails as `answer` does."""
        started = perf_counter()
        try:
            route = await self.router.route(target, deadline)
        except Exception as error:
            raise self.refuse(method, error) from None
        except asyncio.CancelledError:
            self._count_cancelled(method, deadline)
            raise
        route.served.counters.seconds[method].append(perf_counter() - started)
        return route.served

    def refuse(self, method: str, error: Exception, served: Served | None = None) -> Refusal:
        """The refusal for a failure, which is counted once however many handlers pass it on."""
        refusal = refusal_for(error)
        # Their frames would keep the request alive, in a reference cycle.
        error.__traceback__ = None
        error.__context__ = None
        if not refusal.counted:
            refusal.counted = True
            self.count(method, refusal.status, served)
        return refusal

    def count(self, method: str, status: Status, served: Served | None = None) -> None:
        if served:
            served.counters.add("calls", (method, status.name))
        else:
            self._counters.add(Series("calls", labels=(method, status.name)))

    def _submit(
        self, route: Route, codec: Codec[Request], request: Request, target: ActionRequest, hold: Hold, deadline: float
    ) -> Awaitable[bytes]:
        """Reserves the memory for the answer, and queues the call by its estimated cost."""
        served = route.served
        extent = codec.extent(served, request)
        seconds = extent.rows * served.row_seconds + (hold.size - CALL_BYTES) * _SECONDS_PER_BYTE
        hold.add(served.bytes_for(extent.rows, extent.greedy))
        call = PendingCall(codec, request, self._loop.create_future())
        if self.keeps_log:
            call.origin = Origin(target.episode_key, target.evaluation, route.chosen_by, route.in_force)
        return self._scheduler.submit(served, call, extent.rows, seconds, hold, deadline)

    def _count_cancelled(self, method: str, deadline: float, served: Served | None = None) -> None:
        in_time = perf_counter() < deadline - _DEADLINE_SLACK
        self.count(method, Status.CANCELLED if in_time else Status.DEADLINE_EXCEEDED, served)
