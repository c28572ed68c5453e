"""When to try a call again. Every call is safe to repeat, since the server keeps no state per caller."""

import random
import time
from typing import Any

import grpc

from actserve_client.channels import Endpoint
from actserve_client.errors import DeadlineExceeded, Unavailable, error_of
from actserve_policy.errors import ActserveError

_FIRST_PAUSE = 0.01
_LONGEST_PAUSE = 0.25
_JITTER = random.SystemRandom()  # leaves the seeded generator of a simulation alone


class Attempts:
    """The attempts of one call, which share its deadline."""

    __slots__ = ("_last", "_pause", "deadline")

    def __init__(self, timeout: float) -> None:
        self.deadline = time.monotonic() + timeout
        self._pause = _FIRST_PAUSE
        self._last: ActserveError | None = None

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def pause_after(self, error: ActserveError) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        if isinstance(error, DeadlineExceeded) and self._last:
            error = self._last  # it says why there was no answer
        pause = self._pause * _JITTER.uniform(0.5, 1)
        if not isinstance(error, Unavailable) or pause >= self.seconds_left():
            raise error from None
        self._last = error
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause


def call(method: Any, request: Any, endpoint: Endpoint) -> Any:
    """A blocking unary call, with its retries."""
    attempts = Attempts(endpoint.timeout)
    while True:
        try:
            return method(request, attempts.seconds_left(), endpoint.metadata)
        except grpc.RpcError as error:
            time.sleep(attempts.pause_after(error_of(error, endpoint.name)))
