"""actserve.v1.PolicyService."""

import asyncio
import functools
from collections.abc import Awaitable
from typing import Any

from actserve.v1 import policy_pb2 as pb
from actserve_policy.errors import InvalidInput
from actserve_server.core.codecs import Codec
from actserve_server.core.dispatch import Dispatcher
from actserve_server.core.limits import Streams
from actserve_server.core.memory import Hold
from actserve_server.core.routes import InForce
from actserve_server.core.routing import StreamVersions, VersionRequest
from actserve_server.core.statuses import Status
from actserve_server.metrics.counters import Counters, Series
from actserve_server.protocols import messages
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.parsing import parse

NAME = pb.DESCRIPTOR.services_by_name["PolicyService"].full_name
_STREAM = "StreamActions"
_STEPS = {"predict": messages.CODECS["PredictAction"], "sample": messages.CODECS["SampleAction"]}
_INFO_COPIES = 4
_STOCK_CLIENT_BYTES = 4 * 2**20  # the largest reply that a gRPC client takes by default


class PolicyService:
    def __init__(self, dispatcher: Dispatcher, counters: Counters, streams: Streams) -> None:
        self._dispatcher = dispatcher
        self._counters = counters
        self._streams = streams

    def methods(self) -> dict[str, Method]:
        methods = {
            f"/{NAME}/ListPolicies": Method(self._list),
            f"/{NAME}/GetPolicy": Method(self._get),
            f"/{NAME}/{_STREAM}": Method(self._stream, streams=True),
        }
        for name, codec in messages.CODECS.items():
            act = functools.partial(self._act, name, getattr(pb, f"{name}Request"), codec)
            methods[f"/{NAME}/{name}"] = Method(act, large="Batch" in name)
        return methods

    def _act(self, method: str, kind: Any, codec: Codec[Any], data: bytes, call: GrpcCall) -> Awaitable[bytes]:
        request = parse(kind, data, call.hold)
        return self._dispatcher.answer(method, codec, request, request, call.hold, call.deadline)

    async def _list(self, data: bytes, call: GrpcCall) -> bytes:
        whole = parse(pb.ListPoliciesRequest, data, call.hold).all_examples
        reply = list_policies(self._dispatcher, "ListPolicies", call.hold)
        if not whole:
            _drop_largest_examples(reply)
        return reply.SerializeToString()

    async def _get(self, data: bytes, call: GrpcCall) -> bytes:
        request = parse(pb.GetPolicyRequest, data, call.hold)
        reply = await get_policy(self._dispatcher, "GetPolicy", request, call.hold, call.deadline)
        return reply.SerializeToString()

    async def _stream(self, call: GrpcCall) -> None:
        versions = StreamVersions()
        with self._streams.opened():
            try:
                while (data := await self._streams.idle.until(call.deadline, call.read())) is not None:
                    answering = self._step(data, call, versions)
                    del data
                    await call.write(call.framed(await answering))
            except (OSError, asyncio.CancelledError):
                self._counters.add(Series("lost_streams"))
                raise

    async def _step(self, data: bytes, call: GrpcCall, versions: StreamVersions) -> bytes:
        reply = pb.StreamActionsResponse()
        try:
            request = parse(pb.StreamActionsRequest, data, call.hold)
            del data
            reply.id = request.id
            kind = request.WhichOneof("request")
            if kind is None:
                raise InvalidInput("the request is empty, but one of predict and sample is needed")
            asked = getattr(request, kind)
            if not versions and asked.episode_id:  # so that a first step which is sent again meets the same version
                versions.key = asked.episode_id
            answering = self._dispatcher.answer(_STREAM, _STEPS[kind], asked, asked, call.hold, call.deadline, versions)
            getattr(reply, kind).MergeFromString(await answering)
        except Exception as error:
            refusal = self._dispatcher.refuse(_STREAM, error)
            reply.error.code = refusal.status
            reply.error.message = refusal.message
            await asyncio.sleep(0)  # a long run of bad requests must not keep the event loop to itself
        return reply.SerializeToString()


def list_policies(dispatcher: Dispatcher, method: str, hold: Hold) -> pb.ListPoliciesResponse:
    live = [released.live.served for _, released in sorted(dispatcher.registry.released.items())]
    hold.add(_INFO_COPIES * sum(served.info_bytes for served in live))
    dispatcher.count(method, Status.OK)
    return pb.ListPoliciesResponse(policies=[served.info for served in live])


def _drop_largest_examples(reply: pb.ListPoliciesResponse) -> None:
    excess = reply.ByteSize() - _STOCK_CLIENT_BYTES
    for example in sorted((info.example_observation for info in reply.policies), key=pb.Value.ByteSize, reverse=True):
        if excess <= 0:
            return
        excess -= example.ByteSize()
        _empty(example)
        excess += example.ByteSize()


def _empty(value: pb.Value) -> None:
    parts = [*value.tuple.items, *value.dict.entries.values()]
    for part in parts:
        _empty(part)
    if not parts:
        value.array.Clear()
        value.array.SetInParent()


async def get_policy(
    dispatcher: Dispatcher, method: str, target: VersionRequest, hold: Hold, deadline: float
) -> pb.GetPolicyResponse:
    served = await dispatcher.version(method, target, deadline)
    hold.add(_INFO_COPIES * served.info_bytes)
    registry = dispatcher.registry
    released = registry.released.get(target.policy)
    in_force = released.live.in_force if released else InForce()
    return pb.GetPolicyResponse(
        policy=served.info,
        versions=registry.stored_versions(target.policy),
        canary_version=in_force.canary_version,
        canary_percent=in_force.canary_percent,
    )
