"""A load generator that keeps a number of calls open on a loopback server, and returns every reply to be checked.

h2load shows no replies and cannot take turns on a stream, and a gRPC library costs more than the servers do. So this
writes HTTP/2's frames itself.
"""

import itertools
import selectors
import socket
import struct
import time
from collections import Counter

import hpack

DATA = 0
HEADERS = 1
RST_STREAM = 3
SETTINGS = 4
PING = 6
GOAWAY = 7
WINDOW_UPDATE = 8
END_STREAM = ACK = 1
END_HEADERS = 4
FRAME_BYTES = 2**14
FIRST_WINDOW = 2**16 - 1
LARGEST_WINDOW = 2**31 - 1
_HEAD = struct.Struct(">IBI")  # the length with the type, the flags, and the stream


def _frame(kind, flags, stream, payload):
    return _HEAD.pack(len(payload) << 8 | kind, flags, stream) + payload


class _Grpc:
    """A connection with `calls` unary calls open, or that many streams. Each request fits a stream's first window."""

    def __init__(self, address, paths, requests, calls, streams):
        framed = [b"\0" + len(request).to_bytes(4) + request for request in requests]
        assert max(map(len, framed)) <= FIRST_WINDOW
        self._requests = itertools.cycle(
            (i, len(data), [data[at : at + FRAME_BYTES] for at in range(0, len(data), FRAME_BYTES)])
            for i, data in enumerate(framed)
        )
        self._address = address
        self._paths = paths
        self._encoder = hpack.Encoder()
        self._encoded = {}
        self._streams = streams
        self._ids = itertools.count(1, 2)
        self._window = FIRST_WINDOW
        self._free = [0] * calls
        self._open = {}
        self._unread = b""
        self._next = next(self._requests)
        self.out = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
            _frame(SETTINGS, 0, 0, struct.pack(">HI", 4, LARGEST_WINDOW)),
            _frame(WINDOW_UPDATE, 0, 0, (LARGEST_WINDOW - FIRST_WINDOW).to_bytes(4)),
        ]

    def _headers(self, path):
        """Those of a new path move the others in HPACK's table."""
        if path in self._encoded:
            return self._encoded[path]
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": self._address}
        fields |= {"content-type": "application/grpc", "te": "trailers", "grpc-timeout": "30S"}
        first = self._encoder.encode(fields)
        again = self._encoder.encode(fields)
        self._encoded = {path: again} if first != again else self._encoded | {path: again}
        return first

    def ask(self):
        while self._free and self._next[1] <= self._window:
            index, size, pieces = self._next
            self._next = next(self._requests)
            stream = self._free.pop()
            if not stream:
                stream = next(self._ids)
                self.out.append(_frame(HEADERS, END_HEADERS, stream, self._headers(self._paths[index])))
            for piece in pieces:
                self.out.append(_frame(DATA, piece is pieces[-1] and not self._streams, stream, piece))
            self._window -= size
            self._open[stream] = [index, b""]

    def read(self, data, replies):
        data = self._unread + data
        at = 0
        while at + 9 <= len(data):
            word, flags, stream = _HEAD.unpack_from(data, at)
            start = at + 9
            kind = word & 255
            if start + (word >> 8) > len(data):
                break
            at = start + (word >> 8)
            if kind == DATA:
                call = self._open[stream]
                call[1] += data[start:at]
                if self._streams and len(call[1]) == 5 + int.from_bytes(call[1][1:5]):
                    replies.append((call[0], call[1][5:]))
                    self._free.append(stream)
            elif kind == HEADERS:
                if flags & END_STREAM:
                    index, body = self._open.pop(stream)
                    replies.append((index, body[5:] if body else None))
                    self._free.append(0)
            elif kind == WINDOW_UPDATE and not stream:
                self._window += int.from_bytes(data[start:at])
            elif kind in (SETTINGS, PING) and not flags & ACK:
                self.out.append(_frame(kind, ACK, 0, data[start:at] if kind == PING else b""))
            else:
                assert kind != GOAWAY, data[start:at]
                assert kind != RST_STREAM or stream not in self._open, data[start:at]
        self._unread = data[at:]


class _Http1:
    def __init__(self, address, paths, requests):
        head = f"HTTP/1.1\r\nhost: {address}\r\ncontent-type: application/json\r\ncontent-length:"
        pairs = zip(paths, requests, strict=True)
        written = (f"POST {path} {head} {len(body)}\r\n\r\n".encode() + body for path, body in pairs)
        self._requests = itertools.cycle(enumerate(written))
        self._index = None
        self._unread = b""
        self.out = []

    def ask(self):
        if self._index is None:
            self._index, request = next(self._requests)
            self.out.append(request)

    def read(self, data, replies):
        self._unread += data
        if self._unread.endswith(b"}\n"):
            head, _, body = self._unread.partition(b"\r\n\r\n")
            replies.append((self._index, body if head.startswith(b"HTTP/1.1 200") else None))
            self._index = None
            self._unread = b""


def run(address, path, requests, seconds, at_once=64, protocol="unary", pauses=None):
    """Replies a second, and how often each (request's index, reply) came. A refusal's reply is None.

    gRPC, as "unary" or "stream", has 4 connections, and "http" has one for each call. `path` may be a list, with one
    for each request. `pauses` gets the seconds of each wait for the server.
    """
    paths = [path] * len(requests) if isinstance(path, str) else path
    if protocol == "http":
        peers = [_Http1(address, paths, requests) for _ in range(at_once)]
    else:
        count = min(4, at_once)
        peers = [_Grpc(address, paths, requests, at_once // count, protocol == "stream") for _ in range(count)]
    host, port = address.split(":")
    replies = []
    sockets = [socket.create_connection((host, int(port))) for _ in peers]

    def send(connection, peer):
        peer.ask()
        if peer.out:
            connection.sendall(b"".join(peer.out))
            peer.out.clear()

    with selectors.DefaultSelector() as selector:
        began = time.perf_counter()
        for connection, peer in zip(sockets, peers, strict=True):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(connection, selectors.EVENT_READ, peer)
            send(connection, peer)
        while (took := time.perf_counter() - began) < seconds:
            ready = selector.select(1)
            if pauses is not None:
                pauses.append(time.perf_counter() - began - took)
            for key, _ in ready:
                data = key.fileobj.recv(2**16)
                assert data, "the server closed a connection"
                key.data.read(data, replies)
                send(key.fileobj, key.data)
    for connection in sockets:
        connection.close()
    time.sleep(0.2)  # the server finishes what was left open
    return len(replies) / took, Counter(replies)
