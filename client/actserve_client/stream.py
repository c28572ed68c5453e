"""A blocking stream on which each request has a deadline of its own, where gRPC has one for the whole call.

grpcio's public streams pass each message through two more threads, which takes longer than the server does to answer.
So this drives the call from the caller's thread, through the private interface that grpcio's blocking unary calls use.
"""

import contextlib
import queue
import threading
import time
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from actserve_client.channels import Endpoint
from actserve_client.errors import CODES, error_for

_METHOD = b"/actserve.v1.PolicyService/StreamActions"
_NO_FLAGS = 0


class Stream:
    """After a failure it must be closed, or a late reply would be taken for the next one."""

    def __init__(self, channel: Any, endpoint: Endpoint, deadline: float) -> None:
        while not isinstance(channel, cygrpc.Channel):  # interceptors wrap it more than once
            channel = channel._channel
        batches = {
            "opened": (cygrpc.SendInitialMetadataOperation(endpoint.metadata, _NO_FLAGS),),
            "headers": (cygrpc.ReceiveInitialMetadataOperation(_NO_FLAGS),),
            "status": (cygrpc.ReceiveStatusOnClientOperation(_NO_FLAGS),),
        }
        self._call = channel.segregated_call(
            cygrpc.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            _METHOD,
            None,
            None,
            endpoint.metadata,
            None,
            [(operations, tag) for tag, operations in batches.items()],
        )
        self._due = set(batches)
        """The batches that have not ended. Once there is none, gRPC frees the call, and it must not be waited for."""
        self._status: Any = None
        self._endpoint = endpoint
        self._deadline: float | None = deadline
        self._closed: queue.SimpleQueue[bool] = queue.SimpleQueue()  # unlike an Event, it is safe in a finalizer
        self._waiting = threading.Lock()
        threading.Thread(target=self._watch, name="actserve-deadline", daemon=True).start()

    def exchange(self, request: bytes, deadline: float) -> bytes:
        operations = cygrpc.SendMessageOperation(request, _NO_FLAGS), cygrpc.ReceiveMessageOperation(_NO_FLAGS)
        self._deadline = deadline
        with self._waiting:
            try:
                if self._call.operate(operations, "step"):
                    self._due.add("step")
                    while "step" in self._due:
                        event = self._next_event()
                    reply: bytes | None = event.batch_operations[1].message()
                    if reply is not None:
                        return reply
                self._drain()
            except BaseException:  # after Ctrl-C, what is still due is not known
                self._due.clear()
                self._cancel()
                raise
            finally:
                self._deadline = None
        code = CODES.get(self._status.code(), grpc.StatusCode.UNKNOWN)
        if code == grpc.StatusCode.OK:
            raise error_for(grpc.StatusCode.UNAVAILABLE, "the stream ended", self._endpoint.name)
        code = grpc.StatusCode.DEADLINE_EXCEEDED if time.monotonic() >= deadline else code
        raise error_for(code, self._status.details() or "", self._endpoint.name)

    def close(self) -> None:
        """Does not wait."""
        self._closed.put(True)

    def _next_event(self) -> Any:
        event = self._call.next_event()
        self._due.remove(event.tag)
        if event.tag == "status":
            self._status = event.batch_operations[0]
        return event

    def _drain(self) -> None:
        while self._due:
            self._next_event()

    def _cancel(self) -> None:
        self._call.cancel(cygrpc.StatusCode.cancelled, "the caller has given up")

    def _watch(self) -> None:
        """A request made while this sleeps is due no sooner than it wakes, so no request has to wake it."""
        while True:
            deadline = self._deadline
            left = self._endpoint.timeout if deadline is None else deadline - time.monotonic()
            if left <= 0:
                self._cancel()
                self._closed.get()
                break
            with contextlib.suppress(queue.Empty):
                self._closed.get(timeout=left)
                break
        self._end()

    def _end(self) -> None:
        """Half-closes. A cancel would be a reset, of which a server takes only so many."""
        timer = threading.Timer(self._endpoint.timeout, self._cancel)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            timer.start()
        with self._waiting:
            if self._due and self._call.operate((cygrpc.SendCloseFromClientOperation(_NO_FLAGS),), "closed"):
                self._due.add("closed")
            self._drain()
        timer.cancel()
