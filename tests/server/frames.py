"""A gRPC caller at the level of HTTP/2's frames, for what no gRPC library would send."""

import socket
import struct
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc
import h2.config
import h2.connection
import h2.events

CODES = {code.value[0]: code for code in grpc.StatusCode}


def framed(message, compressed=0):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return struct.pack(">BI", compressed, len(data)) + data


@dataclass
class Reply:
    headers: dict = field(default_factory=dict)
    trailers: dict = field(default_factory=dict)
    body: bytes = b""
    ended: bool = False
    trailers_only: bool = False

    @property
    def code(self):
        return CODES[int((self.headers | self.trailers)["grpc-status"])]

    @property
    def details(self):
        return unquote((self.headers | self.trailers).get("grpc-message", ""), errors="strict")

    @property
    def messages(self):
        """Those that have arrived whole."""
        found = []
        rest = self.body
        while len(rest) >= 5 and len(rest) >= (end := 5 + int.from_bytes(rest[1:5])):
            assert rest[0] == 0
            found.append(rest[5:end])
            rest = rest[end:]
        return found


class Caller:
    def __init__(self, address):
        host, port = address.split(":")
        self._address = address
        self._socket = socket.create_connection((host, int(port)), timeout=30)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._h2 = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="ascii"))
        self._h2.initiate_connection()
        self.replies = {}
        self.goaway = None
        self.acknowledges = True
        """Without that, the server can send no more than the first window of 64 KiB."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()

    def open(self, path, headers=None):
        fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": self._address}
        fields |= {"content-type": "application/grpc", "te": "trailers"} | (headers or {})
        stream = self._h2.get_next_available_stream_id()
        self._h2.send_headers(stream, [(name, value) for name, value in fields.items() if value is not None])
        self.replies[stream] = Reply()
        return stream

    def send(self, stream, data, end=False):
        """One frame, if it fits. It is only queued: see `flush`."""
        while not self.replies[stream].ended:
            room = min(self._h2.local_flow_control_window(stream), self._h2.max_outbound_frame_size)
            if len(data) <= room:
                return self._h2.send_data(stream, data, end_stream=end)
            if room:
                self._h2.send_data(stream, data[:room])
                data = data[room:]
            else:
                self._receive()

    def send_within(self, stream, data, seconds):
        """Raises `TimeoutError` once the server has given no room for that long."""
        self._socket.settimeout(seconds)
        self.send(stream, memoryview(data))
        self.flush()

    def window(self, stream):
        return self._h2.local_flow_control_window(stream)

    def cancel(self, stream):
        self._h2.reset_stream(stream, 8)
        self.flush()

    def flush(self):
        self._socket.sendall(self._h2.data_to_send())

    def wait(self, stream, messages=None):
        """The reply, once it has ended or has that many messages."""
        reply = self.replies[stream]
        while not reply.ended and (messages is None or len(reply.messages) < messages):
            self._receive()
        return reply

    def wait_for_headers(self, stream):
        """Leaves the reply's body unread."""
        while not self.replies[stream].headers:
            self._receive()
        return self.replies[stream]

    def call(self, path, *frames, headers=None, half_close=True):
        stream = self.open(path, headers)
        for data in frames:
            self.send(stream, data)
            self.flush()
        if half_close:
            self.send(stream, b"", end=True)
        return self.wait(stream)

    def _receive(self):
        self.flush()
        data = self._socket.recv(2**16)
        if not data:
            raise ConnectionResetError("the server closed the connection")
        for event in self._h2.receive_data(data):
            reply = self.replies.get(getattr(event, "stream_id", None))
            match event:
                case h2.events.ResponseReceived():
                    reply.headers = dict(event.headers)
                    reply.trailers_only = bool(event.stream_ended)
                case h2.events.TrailersReceived():
                    reply.trailers = dict(event.headers)
                case h2.events.DataReceived():
                    reply.body += event.data
                    if self.acknowledges:
                        self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                case h2.events.StreamEnded() | h2.events.StreamReset():
                    reply.ended = True
                case h2.events.ConnectionTerminated():
                    self.goaway = event
