"""gRPC over ASGI, as gRPC's PROTOCOL-HTTP2 document lays it out. It moves bytes, and knows nothing of policies."""

import asyncio
import contextlib
import functools
import math
import struct
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import perf_counter
from typing import Any
from urllib.parse import quote

from actserve_server.core.limits import UPLOAD_SECONDS
from actserve_server.core.memory import TINY_BYTES, Hold
from actserve_server.core.statuses import Refusal, Status, TooLarge
from actserve_server.protocols.asgi import ENCODINGS, Body, Headers, Intake, Receive, Scope, Send
from actserve_server.protocols.security import Tokens
from actserve_server.settings import MIB

STREAM_WINDOW = 9 * MIB
"""What a caller may send before any of it is read. A request takes a round trip for each such window."""
CONNECTION_WINDOW = 10 * MIB
"""The same for all the calls of one connection. It is larger, so that one stalled stream does not stop the others."""
_FIRST_READ_BYTES = 2**16
_BACKLOG_BYTES = 2**15
_BACKLOG_CHARGE = 2 * CONNECTION_WINDOW  # the ASGI server's allocator is slow to give a full window back
CONTENT_TYPE = b"application/grpc"
_PREFIX = struct.Struct(">BI")  # whether a message is compressed, and its length
_UNITS = dict(zip(b"HMSmun", (3600, 60, 1, 1e-3, 1e-6, 1e-9), strict=True))
_UNESCAPED = bytes(byte for byte in range(0x20, 0x7F) if byte != ord("%"))
_HEADERS = [(b"content-type", CONTENT_TYPE)]
_START = {"type": "http.response.start", "status": 200, "headers": _HEADERS, "trailers": True}
_END = {"type": "http.response.body", "body": b""}
_OK = {"type": "http.response.trailers", "headers": [(b"grpc-status", b"0")]}


@dataclass(frozen=True, slots=True)
class Method:
    answer: Callable[..., Awaitable[Any]]
    """From a request and its `GrpcCall` to the reply. If the method `streams`, it takes only the call."""
    streams: bool = False
    large: bool = False
    """Its calls count as in flight while they upload, so an overloaded server refuses them before reading them."""
    public: bool = False
    """It needs no token, and is let in even when the memory budget is spent."""


class GrpcCall:
    """One call's messages, in both directions. Its `hold` covers one request at a time, until that is answered."""

    __slots__ = (
        "_at",
        "_backlogged",
        "_body",
        "_data",
        "_headers",
        "_idle_bytes",
        "_scope",
        "_send",
        "_server",
        "_started",
        "deadline",
        "hold",
    )

    def __init__(self, server: "Grpc", scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        self._server = server
        self._scope = scope
        self._headers = headers
        self._send = send
        self.hold = server.intake.hold(headers)
        self.deadline = math.inf
        self._idle_bytes = self.hold.size
        self._body = Body(receive, self.hold, server.intake.uploads)
        self._data = b""
        self._at = 0
        self._started = False
        self._backlogged = False

    async def read_unary(self) -> bytes:
        """The request of a call that takes exactly one."""
        deadline = self._upload_deadline()
        data = await self._body.read(b"", _FIRST_READ_BYTES, deadline)
        size = len(data) - _PREFIX.size
        if self._body.ended and 0 <= size < _FIRST_READ_BYTES and _PREFIX.unpack_from(data) == (0, size):
            return data[_PREFIX.size :]
        self._data = data
        message = await self._read()
        if message is None:
            raise Refusal(Status.INVALID_ARGUMENT, "the call ended without a request")
        if self._data or await self._body.read(b"", 1, deadline):
            raise Refusal(Status.UNIMPLEMENTED, "this method takes one request, but more came")
        return message

    async def read(self) -> bytes | None:
        """A stream's next message, or None once the caller has half-closed."""
        message = await self._read()
        memory = self.hold.memory
        if memory.held > memory.budget:
            self._server.intake.make_room(urgent=False)
        if self._data or self._backlogged:
            self._note_backlog(len(self._data) > _BACKLOG_BYTES)
        return message

    def framed(self, message: bytes, *, last: bool = False) -> bytes:
        """The reply as `write` takes it. This releases the request's memory, so keep no reference to the request."""
        if last and len(message) <= TINY_BYTES and self.hold.size <= 2 * self._idle_bytes:
            return _PREFIX.pack(0, len(message)) + message
        self.hold.release(keep=self._idle_bytes + len(self._data))
        return self.hold.memory.until_sent(_PREFIX.pack(0, len(message)) + message)

    async def write(self, framed: bytes, *, last: bool = False) -> None:
        if not self._started:
            self._started = True
            await self._send(_START)
        sending = self._send({"type": "http.response.body", "body": framed, "more_body": not last})
        if not last and asyncio.isfuture(sending):  # the caller is not reading, and may go on sending meanwhile
            try:
                self._note_backlog(True)
            except Refusal:
                sending.cancel()
                raise
        await sending
        if last:
            await self._send(_OK)

    def close(self) -> None:
        self.hold.release()
        if self._backlogged:
            self._note_backlog(False)

    async def end(self, status: Status, message: str = "") -> None:
        trailers = [(b"grpc-status", b"%d" % status)]
        if message:
            trailers.append((b"grpc-message", quote(message.strip(), _UNESCAPED, errors="replace").encode()))
        if status == Status.UNIMPLEMENTED:
            trailers.append((b"grpc-accept-encoding", b",".join([b"identity", *ENCODINGS])))
        if self._started:
            await self._send(_END)
            await self._send({"type": "http.response.trailers", "headers": trailers})
        else:  # "Trailers-Only", without which a client's retry policy does not apply
            await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS + trailers})
            await self._send(_END)

    def _upload_deadline(self) -> float:
        limit = perf_counter() + UPLOAD_SECONDS
        return limit if limit < self.deadline else self.deadline

    def _note_backlog(self, backlogged: bool) -> None:
        if backlogged != self._backlogged:
            self._server.backlogs.change(self._scope["client"], 1 if backlogged else -1)
            self._backlogged = backlogged

    async def _read(self) -> bytes | None:
        if len(self._data) - self._at < _PREFIX.size:
            self._data = await self._body.read(self._data[self._at :], _PREFIX.size, None)
            self._at = 0
            if not self._data:
                return None
            if len(self._data) < _PREFIX.size:
                raise _malformed("the request ends inside a message")
        compressed, size = _PREFIX.unpack_from(self._data, self._at)
        if size > self._server.max_bytes:
            raise self._too_large(size)
        start = self._at + _PREFIX.size
        end = start + size
        if end <= len(self._data):
            message = self._data[start:end]
            self._at = end
        else:
            message = await self._read_rest(start, size)
        if self._at == len(self._data):
            self._data = b""
            self._at = 0
        return await self._inflated(message, compressed) if compressed else message

    async def _read_rest(self, start: int, size: int) -> bytes:
        underway = 0
        if size > _FIRST_READ_BYTES:
            self.hold.check(2 * size)  # with its parsed form
            underway = min(size, STREAM_WINDOW)  # what the ASGI server may hold of it, unread
            self.hold.add(underway)
        data = await self._body.read(self._data[start:], size, self._upload_deadline())
        self.hold.release(keep=self.hold.size - underway)
        if len(data) < size:
            raise _malformed("the request ends inside a message")
        self._data = data[size:]
        self._at = 0
        return data[:size]

    async def _inflated(self, message: bytes, flag: int) -> bytes:
        encoding = self._headers.get(b"grpc-encoding", b"identity")
        if flag != 1 or encoding == b"identity":
            raise _malformed(f"a message has the compression flag {flag}, which does not fit the call's grpc-encoding")
        if encoding not in ENCODINGS:
            raise Refusal(Status.UNIMPLEMENTED, "the grpc-encoding is unknown; this server takes gzip and deflate")
        try:
            message = await self._server.intake.inflate(message, encoding, self._server.max_bytes, self.hold)
        except zlib.error as error:
            raise _malformed(f"a message does not decompress: {error}") from None
        if len(message) > self._server.max_bytes:
            raise self._too_large(len(message))
        return message

    def _too_large(self, size: int) -> TooLarge:
        """Clients know "larger than max" from gRPC's own servers."""
        return TooLarge(f"Received message larger than max ({size} vs. {self._server.max_bytes})")


def _malformed(message: str) -> Refusal:
    return Refusal(Status.INTERNAL, message)


@functools.lru_cache(256)
def _seconds(timeout: bytes) -> float:
    if not (timeout[:-1].isdigit() and len(timeout) <= 9 and timeout[-1] in _UNITS):
        raise _malformed("grpc-timeout is malformed: up to 8 digits and a unit are needed, such as 100m")
    return int(timeout[:-1]) * _UNITS[timeout[-1]]


class _Backlogs:
    """The connections with a stream that sends ahead, or does not read. The ASGI server may hold a window of each."""

    def __init__(self, intake: Intake) -> None:
        self._memory = intake.memory
        self._streams: Counter[Any] = Counter()

    def change(self, connection: Any, streams: int) -> None:
        connection = tuple(connection)
        if not self._streams[connection]:
            Hold(self._memory, 0).check(_BACKLOG_CHARGE)
            self._memory.held += _BACKLOG_CHARGE
        self._streams[connection] += streams
        if not self._streams[connection]:
            del self._streams[connection]
            self._memory.held -= _BACKLOG_CHARGE


class Grpc:
    """Answers `methods`, which go by their paths. `refuse` turns a method's name and its failure into a refusal."""

    def __init__(
        self,
        methods: Mapping[str, Method],
        max_bytes: int,
        intake: Intake,
        tokens: Tokens,
        refuse: Callable[[str, Exception], Refusal],
    ) -> None:
        self.max_bytes = max_bytes
        self.intake = intake
        self.backlogs = _Backlogs(intake)
        self._methods = methods
        self._tokens = tokens
        self._refuse = refuse

    async def answer(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        intake = self.intake
        method = self._methods.get(scope["path"])
        call = GrpcCall(self, scope, headers, receive, send)
        try:
            if method is None:
                raise Refusal(Status.UNIMPLEMENTED, "this server has no such method", counted=True)
            if self._tokens.required and not method.public:
                self._tokens.check(scope["headers"])
            if intake.memory.held > intake.memory.budget:
                intake.make_room(urgent=method.public and not method.streams)
            if (timeout := headers.get(b"grpc-timeout")) is not None:
                call.deadline = perf_counter() + _seconds(timeout)
            if method.streams:
                await method.answer(call)
                await call.end(Status.OK)
                return
            if method.large:
                intake.limits.take()
            try:
                request = await call.read_unary()
            finally:
                if method.large:
                    intake.limits.release()
            answering = method.answer(request, call)
            del request  # it is parsed by now, and a large one should not be held twice
            await call.write(call.framed(await answering, last=True), last=True)
        except OSError:
            pass  # the caller has left
        except Exception as error:
            refusal = self._refuse(scope["path"].rpartition("/")[2], error)
            with contextlib.suppress(OSError):
                await call.end(refusal.status, refusal.message)
        finally:
            call.close()
