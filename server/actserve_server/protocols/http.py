"""The JSON API, for engines where gRPC is hard. Observations and actions are plain JSON, shaped by their space."""

import contextlib
import functools
import math
import re
import zlib
from collections.abc import Awaitable
from time import perf_counter
from urllib.parse import parse_qsl

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from actserve_policy.errors import InvalidInput
from actserve_server.core.dispatch import Dispatcher
from actserve_server.core.limits import UPLOAD_SECONDS
from actserve_server.core.memory import CALL_BYTES, Hold
from actserve_server.core.rewards import Rewards
from actserve_server.core.statuses import Status, TooLarge
from actserve_server.protocols.asgi import ENCODINGS, Body, Headers, Intake, Receive, Scope, Send
from actserve_server.protocols.health import Health
from actserve_server.protocols.json_messages import VERBS, RewardBody, target_of, to_json
from actserve_server.protocols.policy_service import get_policy, list_policies
from actserve_server.protocols.security import Tokens
from actserve_server.settings import MIB

_PATHS = re.compile(r"/v1/(?:(health)|policies(?:/([^/]+)(?:/(predict|sample|reward))?)?)")
_ROUTES = "POST /v1/policies/NAME/predict, /sample and /reward, and GET /v1/policies, /v1/policies/NAME and /v1/health"
_STATUSES = {
    Status.INVALID_ARGUMENT: 400,
    Status.UNAUTHENTICATED: 401,
    Status.NOT_FOUND: 404,
    Status.DEADLINE_EXCEEDED: 408,
    Status.FAILED_PRECONDITION: 409,
    Status.RESOURCE_EXHAUSTED: 429,
    Status.INTERNAL: 500,
    Status.UNAVAILABLE: 503,
}


class HttpApi:
    def __init__(
        self, dispatcher: Dispatcher, rewards: Rewards, health: Health, max_bytes: int, intake: Intake, tokens: Tokens
    ) -> None:
        self._dispatcher = dispatcher
        self._rewards = rewards
        self._health = health
        self._max_bytes = max_bytes
        self._intake = intake
        self._tokens = tokens

    async def answer(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        route = _PATHS.fullmatch(scope["path"])
        if route is None:
            return await self._respond(send, 404, _error(f"Not Found: this server answers {_ROUTES}"))
        health, name, verb = route.groups()
        if scope["method"] not in (allowed := ("POST",) if verb else ("GET", "HEAD")):
            error = _error(f"Method Not Allowed: this server answers {_ROUTES}")
            return await self._respond(send, 405, error, (b"allow", ", ".join(allowed).encode()))
        if health:
            return await self._respond(send, 200 if self._health.ready else 503, to_json({"ready": self._health.ready}))
        method = f"http_{verb or ('get' if name else 'list')}"
        memory = self._intake.memory
        hold = self._intake.hold(headers)
        try:
            if self._tokens.required:
                self._tokens.check(scope["headers"])
            if memory.held > memory.budget:
                self._intake.make_room(urgent=False)
            if verb:
                reply = memory.until_sent(await self._post(method, name, verb, headers, receive, hold))
            else:
                reply = memory.until_sent(await self._get(method, name, scope["query_string"], hold))
        except ConnectionResetError:
            self._dispatcher.count(method, Status.CANCELLED)
        except Exception as failure:
            refusal = self._dispatcher.refuse(method, failure)
            challenge = [(b"www-authenticate", b"Bearer")] if refusal.status == Status.UNAUTHENTICATED else []
            code = {TooLarge: 413, _NotJson: 415}.get(type(failure), _STATUSES[refusal.status])
            await self._respond(send, code, _error(refusal.message), *challenge)
        else:
            hold.release(keep=CALL_BYTES)
            await self._respond(send, 200, reply)
        finally:
            hold.release()

    async def _get(self, method: str, name: str | None, query_string: bytes, hold: Hold) -> bytes:
        if name is None:
            return _plain(list_policies(self._dispatcher, method, hold))
        key = dict(parse_qsl(query_string.decode(errors="replace"))).get("episode_key", "")
        return _plain(await get_policy(self._dispatcher, method, target_of(name, 0, key), hold, math.inf))

    async def _post(self, method: str, name: str, verb: str, headers: Headers, receive: Receive, hold: Hold) -> bytes:
        if verb == "reward" or (b"origin" in headers and self._dispatcher.keeps_log):
            _check_json(headers)
        data = await self._read(headers, receive, hold)
        if verb == "reward":
            return await self._reward(method, name, RewardBody.parse(data, hold), hold)
        kind, codec = VERBS[verb]
        body = kind.parse(data, hold)
        target = target_of(name, body.version, body.episode_key, body.evaluation)
        return await self._dispatcher.answer(method, codec, body, target, hold, math.inf)

    async def _read(self, headers: Headers, receive: Receive, hold: Hold) -> bytes:
        body = Body(receive, hold, self._intake.uploads)
        data = await body.read(b"", self._max_bytes + 1, perf_counter() + UPLOAD_SECONDS)
        encoding = headers.get(b"content-encoding", b"identity").lower()
        if encoding != b"identity" and len(data) <= self._max_bytes:
            if encoding not in ENCODINGS:
                raise InvalidInput("the body's Content-Encoding is unknown; this server takes gzip and deflate")
            try:
                data = await self._intake.inflate(data, encoding, self._max_bytes, hold)
            except zlib.error:
                raise InvalidInput("the body is cut short, or wrongly encoded") from None
        if len(data) > self._max_bytes:
            raise TooLarge(f"the body is over the limit of {self._max_bytes // MIB} MiB (the server's --max-body-mib)")
        return data

    async def _reward(self, method: str, name: str, body: RewardBody, hold: Hold) -> bytes:
        target = target_of(name, body.version)
        decode = functools.partial(body.rewards, target.version)
        await self._rewards.report(method, target.policy, decode, bool(body.durable), hold, math.inf)
        return to_json({})

    def _respond(self, send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> Awaitable[None]:
        """A stopping server asks its callers not to use the connection again, as it may close it under their call."""
        if self._health.stopping:
            return respond(send, status, body, *headers, (b"connection", b"close"))
        return respond(send, status, body, *headers)


class _NotJson(InvalidInput):
    """Any web page can POST plain text to a loopback port, with no CORS preflight. Such a call must write nothing."""


def _check_json(headers: Headers) -> None:
    if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
        raise _NotJson("this call writes to the decision log, so it needs the header 'content-type: application/json'")


def _plain(message: Message) -> bytes:
    return to_json(MessageToDict(message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True))


def _error(message: str) -> bytes:
    return to_json({"error": message})


def reject(send: Send, status: int, message: str, *headers: tuple[bytes, bytes]) -> Awaitable[None]:
    """For a request that is for neither protocol."""
    return respond(send, status, _error(message), *headers)


async def respond(send: Send, status: int, body: bytes, *headers: tuple[bytes, bytes]) -> None:
    described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body)), *headers]
    with contextlib.suppress(OSError):  # the caller has left
        await send({"type": "http.response.start", "status": status, "headers": described})
        await send({"type": "http.response.body", "body": body})
