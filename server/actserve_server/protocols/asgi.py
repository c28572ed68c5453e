"""What gRPC and HTTP share on top of ASGI: letting a call in, and reading its body within the limits."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from types import CoroutineType
from typing import Any, TypeAlias

from actserve_server.core.limits import Limits, Waits, too_slow
from actserve_server.core.memory import CALL_BYTES, TINY_BYTES, Hold, Memory

Scope: TypeAlias = Mapping[str, Any]
Headers: TypeAlias = dict[bytes, bytes]
Receive: TypeAlias = Callable[[], Awaitable[Mapping[str, Any]]]
Send: TypeAlias = Callable[[Any], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]

ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_INFLATED_AT_ONCE = 2**16  # on the event loop; the rest takes a thread


class Intake:
    """The limits that a request meets while it arrives."""

    def __init__(self, limits: Limits, memory: Memory) -> None:
        self.limits = limits
        self.memory = memory
        self.uploads = Waits(too_slow)

    def hold(self, headers: Headers) -> Hold:
        """For a new call. The ASGI server keeps a copy of its headers too."""
        return Hold(self.memory, CALL_BYTES + 2 * len(b"".join(headers.values())))

    def make_room(self, *, urgent: bool) -> None:
        """When the memory budget is spent: ends the upload that has been silent longest, or refuses this call."""
        if not self.uploads.end_oldest(self.memory.exhausted()) and not urgent:
            raise self.memory.exhausted()

    async def inflate(self, data: bytes, encoding: bytes, most: int, hold: Hold) -> bytes:
        """The decompressed data, cut after `most` + 1 bytes. Raises `zlib.error` if it is damaged."""
        inflater = zlib.decompressobj(ENCODINGS[encoding])
        pieces = [inflater.decompress(data, _INFLATED_AT_ONCE)]
        size = len(pieces[0])
        hold.add(size)
        asked = _INFLATED_AT_ONCE
        while len(pieces[-1]) == asked and not inflater.eof and size <= most:
            asked = min(size, most + 1 - size)  # doubling, so that memory is taken only as it proves to be needed
            before = hold.size
            hold.add(2 * asked + len(inflater.unconsumed_tail))
            with self.limits.taken():
                pieces.append(await asyncio.to_thread(inflater.decompress, inflater.unconsumed_tail, asked))
            hold.release(keep=before + len(pieces[-1]))
            size += len(pieces[-1])
        if size <= most and (not inflater.eof or inflater.unused_data):
            raise zlib.error("it is cut short, or has bytes after its end")
        return b"".join(pieces)


class Body:
    __slots__ = ("_hold", "_receive", "_uploads", "ended")

    def __init__(self, receive: Receive, hold: Hold, uploads: Waits) -> None:
        self._receive = receive
        self._hold = hold
        self._uploads = uploads
        self.ended = False

    async def read(self, data: bytes, size: int, deadline: float | None) -> bytes:
        """`data` and what follows it, until there are `size` bytes or more, or the body has ended.

        With a deadline, this is an upload, which `make_room` may end. Without one, it is a stream between requests.
        """
        gathered: bytes | bytearray = data
        while len(gathered) < size and not self.ended:
            receiving = self._receive()
            # What has arrived already is neither a future nor a coroutine, and needs no timer.
            if deadline is not None and (hasattr(receiving, "cancel") or type(receiving) is CoroutineType):
                receiving = self._uploads.until(deadline, receiving)
            event = await receiving
            if event["type"] != "http.request":
                raise ConnectionResetError("the caller has left")
            self.ended = not event.get("more_body")
            if chunk := event.get("body"):
                if gathered:
                    gathered = gathered if isinstance(gathered, bytearray) else bytearray(gathered)
                    gathered += chunk
                else:
                    gathered = chunk
                if len(gathered) > TINY_BYTES:
                    self._hold.add(len(chunk))
        return gathered if isinstance(gathered, bytes) else bytes(gathered)
