"""grpc.health.v1.Health."""

import asyncio

from grpc_health.v1 import health_pb2 as pb

from actserve_server.core.limits import Streams, Waits, stopping, too_late
from actserve_server.core.statuses import Refusal, Status
from actserve_server.protocols import policy_service
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.parsing import parse

NAME = pb.DESCRIPTOR.services_by_name["Health"].full_name
LIVENESS = "liveness"
_SERVICES = ("", policy_service.NAME, LIVENESS)
_LAST_WATCH_SECONDS = 0.1
_Reply = pb.HealthCheckResponse


class Health:
    """The services "" and PolicyService are readiness. LIVENESS is SERVING for as long as the event loop answers."""

    def __init__(self, watches: Streams) -> None:
        self.ready = False
        self.stopping = False
        self._watches = watches
        self._changes = Waits(too_late)
        self._changed = asyncio.Event()

    def update(self, can_answer: bool, stopping: bool) -> None:
        ready = can_answer and not stopping
        if (ready, stopping) != (self.ready, self.stopping):
            self.ready = ready
            self.stopping = stopping
            self._changed.set()
            self._changed = asyncio.Event()

    def methods(self) -> dict[str, Method]:
        return {
            f"/{NAME}/Check": Method(self._check, public=True),
            f"/{NAME}/List": Method(self._list, public=True),
            f"/{NAME}/Watch": Method(self._watch, streams=True, public=True),
        }

    def _status(self, service: str) -> bytes:
        status = _Reply.SERVING if self.ready or service == LIVENESS else _Reply.NOT_SERVING
        reply: bytes = _Reply(status=status if service in _SERVICES else _Reply.SERVICE_UNKNOWN).SerializeToString()
        return reply

    async def _check(self, data: bytes, call: GrpcCall) -> bytes:
        service = parse(pb.HealthCheckRequest, data, call.hold).service
        if service not in _SERVICES:
            raise Refusal(Status.NOT_FOUND, f'the services with a health are "" and "{LIVENESS}"')
        return self._status(service)

    async def _list(self, *_: object) -> bytes:
        """A HealthListResponse, which older releases of grpcio-health-checking lack: field 1 maps names to statuses."""
        entries = (_field(1, service.encode()) + _field(2, self._status(service)) for service in _SERVICES)
        return b"".join(_field(1, entry) for entry in entries)

    async def _watch(self, call: GrpcCall) -> None:
        with self._watches.opened():
            data = await self._watches.idle.until(call.deadline, call.read_unary())
            service = parse(pb.HealthCheckRequest, data, call.hold).service
            service = service if service in _SERVICES else "unknown"  # the watch must not keep a long name
            del data
            while not self.stopping:
                changed = self._changed
                await call.write(call.framed(self._status(service)))
                await self._changes.until(call.deadline, changed.wait())
            # Behind a proxy, a client would take this NOT_SERVING to mean every replica. So end the watch soon: the
            # client's next one reaches another replica.
            await call.write(call.framed(self._status(service)))
            await asyncio.sleep(_LAST_WATCH_SECONDS)
            raise stopping()


def _field(number: int, data: bytes) -> bytes:
    """For fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(data)]) + data
