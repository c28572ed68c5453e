"""The six gRPC calls of the Open Inference Protocol (KServe v2). A model is a policy."""

import re
from collections.abc import Awaitable
from importlib import metadata
from typing import Any

from actserve.v1 import open_inference_pb2 as pb
from actserve_policy.errors import InvalidInput, brief
from actserve_server.core.dispatch import Dispatcher
from actserve_server.core.routing import Target
from actserve_server.core.statuses import Refusal, Status
from actserve_server.protocols import inference_messages
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.health import Health
from actserve_server.protocols.parsing import parse

NAME = "inference.GRPCInferenceService"
METHODS = ("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata", "ModelInfer")


def _model(name: str, version: str) -> Target:
    if version and not re.fullmatch(r"[0-9]{0,9}", version):
        raise InvalidInput(f"the version is {brief(version)}, but a whole number is needed, or none for the live one")
    return Target(name, int(version or 0))


class InferenceService:
    def __init__(self, dispatcher: Dispatcher, health: Health) -> None:
        self._dispatcher = dispatcher
        self._health = health

    def methods(self) -> dict[str, Method]:
        return {
            f"/{NAME}/ServerLive": Method(self._server_live, public=True),
            f"/{NAME}/ServerReady": Method(self._server_ready, public=True),
            f"/{NAME}/ServerMetadata": Method(self._server_metadata),
            f"/{NAME}/ModelReady": Method(self._model_ready),
            f"/{NAME}/ModelMetadata": Method(self._model_metadata),
            f"/{NAME}/ModelInfer": Method(self._model_infer, large=True),
        }

    async def _server_live(self, *_: Any) -> bytes:
        return pb.ServerLiveResponse(live=True).SerializeToString()

    async def _server_ready(self, *_: Any) -> bytes:
        return pb.ServerReadyResponse(ready=self._health.ready).SerializeToString()

    async def _server_metadata(self, *_: Any) -> bytes:
        reply = pb.ServerMetadataResponse(name=inference_messages.PLATFORM, version=metadata.version("actserve"))
        return reply.SerializeToString()

    async def _model_ready(self, data: bytes, call: GrpcCall) -> bytes:
        request = parse(pb.ModelReadyRequest, data, call.hold)
        try:
            await self._dispatcher.version("ModelReady", _model(request.name, request.version), call.deadline)
        except Refusal as refusal:
            if refusal.status not in (Status.NOT_FOUND, Status.FAILED_PRECONDITION):
                raise
            return pb.ModelReadyResponse(ready=False).SerializeToString()
        return pb.ModelReadyResponse(ready=True).SerializeToString()

    async def _model_metadata(self, data: bytes, call: GrpcCall) -> bytes:
        request = parse(pb.ModelMetadataRequest, data, call.hold)
        served = await self._dispatcher.version("ModelMetadata", _model(request.name, request.version), call.deadline)
        versions = self._dispatcher.registry.stored_versions(request.name)
        return inference_messages.metadata(served, versions).SerializeToString()

    def _model_infer(self, data: bytes, call: GrpcCall) -> Awaitable[bytes]:
        request = parse(pb.ModelInferRequest, data, call.hold)
        model = _model(request.model_name, request.model_version)
        if request.parameters:
            parameters = inference_messages.parameters(request)
            key = parameters.get("episode_key")
            evaluation = inference_messages.flag(parameters, "evaluation")
            model = model._replace(episode_key="" if key is None else str(key), evaluation=evaluation)
        return self._dispatcher.answer("ModelInfer", inference_messages.CODEC, request, model, call.hold, call.deadline)
