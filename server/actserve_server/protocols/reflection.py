"""Server reflection, from a pool of descriptors of its own."""

import asyncio
import functools
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from actserve.v1 import open_inference_pb2, policy_pb2
from actserve_server.core.limits import Streams
from actserve_server.protocols import health, open_inference, policy_service, reward_service
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.parsing import parse

_PACKAGES = ("grpc.reflection.v1", reflection_pb2.DESCRIPTOR.package)  # the two differ only in their names
_NAMES = [f"{package}.ServerReflection" for package in _PACKAGES]


class Reflection:
    def __init__(self, streams: Streams) -> None:
        self._streams = streams

    def methods(self) -> dict[str, Method]:
        return {f"/{name}/ServerReflectionInfo": Method(self._answer, streams=True) for name in _NAMES}

    async def _answer(self, call: GrpcCall) -> None:
        with self._streams.opened():
            while (data := await self._streams.idle.until(call.deadline, call.read())) is not None:
                answering = _reply(parse(reflection_pb2.ServerReflectionRequest, data, call.hold))
                del data
                await call.write(call.framed(await answering))


async def _reply(request: reflection_pb2.ServerReflectionRequest) -> bytes:
    (reply,) = (await asyncio.to_thread(_servicer)).ServerReflectionInfo([request], None)
    data: bytes = reply.SerializeToString()
    return data


@functools.cache
def _servicer() -> Any:
    from grpc_reflection.v1alpha import reflection  # it imports all of grpcio, which nothing else here needs

    pool = descriptor_pool.DescriptorPool()
    for module in (policy_pb2, health_pb2):
        pool.Add(_described(module.DESCRIPTOR))
    for package in _PACKAGES:
        file = _described(reflection_pb2.DESCRIPTOR, package)
        file.name = f"{package.replace('.', '/')}/reflection.proto"
        for method in file.service[0].method:
            method.input_type = f".{package}.ServerReflectionRequest"
            method.output_type = f".{package}.ServerReflectionResponse"
        pool.Add(file)

    package, service = open_inference.NAME.split(".")
    file = _described(open_inference_pb2.DESCRIPTOR, package)
    methods = file.service.add(name=service).method
    for name in open_inference.METHODS:
        methods.add(name=name, input_type=f".{package}.{name}Request", output_type=f".{package}.{name}Response")
    pool.Add(file)
    services = [policy_service.NAME, reward_service.NAME, open_inference.NAME, health.NAME, *_NAMES]
    return reflection.ReflectionServicer(services, pool)


def _described(descriptor: Any, package: str | None = None) -> FileDescriptorProto:
    """Generated Python leaves the JSON names out, so grpcurl would print other names than from a .proto."""
    file = FileDescriptorProto.FromString(descriptor.serialized_pb)
    file.package = package or file.package
    pending = [(message, descriptor.message_types_by_name[message.name]) for message in file.message_type]
    for message, known in pending:
        pending += [(nested, known.nested_types_by_name[nested.name]) for nested in message.nested_type]
        for field in message.field:
            field.json_name = known.fields_by_name[field.name].json_name
            if field.type_name:
                field.type_name = field.type_name.replace(descriptor.package, file.package, 1)
    return file
