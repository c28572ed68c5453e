"""A blocking stream on which each request has a deadline of its own, where gRPC has one for the whole call."""

import contextlib
import queue
import threading
import time
from typing import Any

import grpc

from actserve.v1 import policy_pb2 as pb
from actserve_client.channels import Endpoint
from actserve_client.errors import error_for


class Stream:
    """After a failure it must be closed, or a late reply would be taken for the next one."""

    def __init__(self, method: Any, endpoint: Endpoint, deadline: float) -> None:
        self._endpoint = endpoint
        self._requests: queue.SimpleQueue[pb.StreamActionsRequest | None] = queue.SimpleQueue()
        self._call = method(iter(self._requests.get, None), metadata=endpoint.metadata)
        self._deadline: float | None = deadline
        self._closed: queue.SimpleQueue[bool] = queue.SimpleQueue()  # unlike an Event, it is safe in a finalizer
        threading.Thread(target=self._watch, name="actserve-deadline", daemon=True).start()

    def exchange(self, request: pb.StreamActionsRequest, deadline: float) -> pb.StreamActionsResponse:
        self._deadline = deadline
        self._requests.put(request)
        try:
            reply: pb.StreamActionsResponse = next(self._call)
            return reply
        except grpc.RpcError:
            code = grpc.StatusCode.DEADLINE_EXCEEDED if time.monotonic() >= deadline else self._call.code()
            raise error_for(code, self._call.details() or "", self._endpoint.name) from None
        except StopIteration:
            raise error_for(grpc.StatusCode.UNAVAILABLE, "the stream ended", self._endpoint.name) from None
        finally:
            self._deadline = None

    def close(self) -> None:
        """Half-closes without waiting. Cancelling would reset the stream, and too many resets close the connection."""
        self._requests.put(None)
        self._closed.put(True)

    def _watch(self) -> None:
        """Cancels the call at a request's deadline. It sleeps one timeout at most, so no request needs to wake it."""
        while True:
            deadline = self._deadline
            left = self._endpoint.timeout if deadline is None else deadline - time.monotonic()
            if left <= 0:
                break
            with contextlib.suppress(queue.Empty):
                self._closed.get(timeout=left)
                with contextlib.suppress(grpc.FutureTimeoutError, grpc.FutureCancelledError):
                    self._call.exception(self._endpoint.timeout)  # waits for the server to end the stream
                break
        self._call.cancel()
