"""The ASGI application: gRPC, with health, reflection and the Open Inference Protocol, and the JSON API."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from actserve_server.core.dispatch import Dispatcher
from actserve_server.core.limits import Limits, Streams
from actserve_server.core.memory import Memory
from actserve_server.core.registry import Registry
from actserve_server.core.rewards import Rewards
from actserve_server.metrics.counters import Counters, Series
from actserve_server.protocols import reflection
from actserve_server.protocols.asgi import Intake, Receive, Scope, Send
from actserve_server.protocols.grpc import CONTENT_TYPE, Grpc
from actserve_server.protocols.health import Health
from actserve_server.protocols.http import HttpApi, reject
from actserve_server.protocols.open_inference import InferenceService
from actserve_server.protocols.policy_service import PolicyService
from actserve_server.protocols.reward_service import RewardService
from actserve_server.protocols.security import Tokens
from actserve_server.settings import MIB, Settings

if TYPE_CHECKING:
    from actserve_server.recording.recorders import Recorders


class Application:
    """Made, and used, on one event loop. JSON is answered on `http_port` alone. It has no lifespan events."""

    def __init__(
        self,
        registry: Registry,
        counters: Counters,
        log: "Recorders | None",
        settings: Settings,
        threads: int,
        http_port: int | None,
    ) -> None:
        self._limits = Limits(settings.max_in_flight)
        self._memory = Memory(settings.memory_budget)
        intake = Intake(self._limits, self._memory)
        tokens = Tokens(settings.token_file)
        dispatcher = Dispatcher(registry, counters, self._limits, threads, log.decisions if log else None)
        rewards = Rewards(dispatcher, counters, log)
        self._episodes = Streams(settings.max_streams)
        self._others = Streams(settings.max_streams)
        self.health = Health(self._others)
        methods = (
            PolicyService(dispatcher, counters, self._episodes).methods()
            | RewardService(rewards).methods()
            | InferenceService(dispatcher, self.health).methods()
            | self.health.methods()
            | reflection.Reflection(self._others).methods()
        )
        self._grpc = Grpc(methods, settings.max_message_mib * MIB, intake, tokens, dispatcher.refuse)
        self._http = HttpApi(dispatcher, rewards, self.health, settings.max_body_mib * MIB, intake, tokens)
        self._http_port = http_port

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return send({"type": "websocket.close"})
        headers = dict(scope["headers"])
        kind = headers.get(b"content-type", b"")
        if kind == CONTENT_TYPE or kind.lower().partition(b";")[0].strip() in (CONTENT_TYPE, CONTENT_TYPE + b"+proto"):
            if scope["method"] == "POST":
                return self._grpc.answer(scope, headers, receive, send)
            return reject(send, 405, "a gRPC call is a POST", (b"allow", b"POST"))
        if self._http_port and scope["server"][1] == self._http_port:
            return self._http.answer(scope, headers, receive, send)
        return reject(send, 415, "this port takes application/grpc; JSON goes to --http-address")

    def gauges(self) -> dict[Series, float]:
        return {
            Series("in_flight"): self._limits.in_flight,
            Series("open_streams"): self._episodes.open,
            Series("held_bytes"): self._memory.held,
            Series("memory_budget_bytes"): self._memory.budget,
        }

    def end_streams(self) -> None:
        """Each ends with UNAVAILABLE, after its current request."""
        self._episodes.idle.end()
        self._others.idle.end()
