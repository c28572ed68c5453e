"""What a worker takes on at once, and how long it waits for a caller. Use it only on the event loop."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from time import perf_counter
from typing import TypeAlias, TypeVar

from actserve_server.core.statuses import Refusal, Status

UPLOAD_SECONDS = 30
_SWEEP_SECONDS = 0.05
_EARLY_SECONDS = 0.02
_EARLY_SHARE = 0.2

T = TypeVar("T")
Task: TypeAlias = asyncio.Task[object]


class Limits:
    """Counts the calls in flight."""

    def __init__(self, max_in_flight: int) -> None:
        self.in_flight = 0
        self._max_in_flight = max_in_flight

    def take(self) -> None:
        if self.in_flight >= self._max_in_flight:
            message = f"the server is overloaded, with {self.in_flight} calls in flight: try again shortly"
            raise Refusal(Status.RESOURCE_EXHAUSTED, message)
        self.in_flight += 1

    def release(self) -> None:
        self.in_flight -= 1

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.release()


def seconds_to_wait(deadline: float) -> float:
    """The seconds that a call may wait for its work to start.

    It is refused a little before its deadline. Its caller would otherwise reset it, and many resets close a connection.
    """
    left = deadline - perf_counter()
    return left - min(_EARLY_SECONDS, _EARLY_SHARE * left)


def too_late() -> Refusal:
    return Refusal(Status.DEADLINE_EXCEEDED, "the deadline passed before the call could be answered")


def stopping() -> Refusal:
    return Refusal(Status.UNAVAILABLE, "the server is stopping: open the stream again", counted=True)


def too_slow() -> Refusal:
    message = f"the request did not arrive within {UPLOAD_SECONDS} s, or before its deadline"
    return Refusal(Status.DEADLINE_EXCEEDED, message)


class Waits:
    """Timeouts for tasks that wait for their callers. A wait ends at its deadline, or when the server stops.

    They share one timer, since `asyncio.timeout` would add a fifth to the cost of a small call.
    """

    def __init__(self, expired: Callable[[], Refusal]) -> None:
        self._expired = expired
        self._ended = False
        self._sweeping = False
        self._loop = asyncio.get_running_loop()  # kept, as each look-up makes a system call
        self._deadlines: dict[Task, float] = {}
        self._interrupted: dict[Task, Refusal] = {}

    async def until(self, deadline: float, wait: Awaitable[T]) -> T:
        if self._ended:
            if isinstance(wait, Coroutine):
                wait.close()
            raise stopping()
        task = asyncio.current_task(self._loop)
        assert task is not None
        self._deadlines[task] = deadline
        if not self._sweeping and deadline < math.inf:
            self._sweep_soon()
        try:
            return await wait
        except asyncio.CancelledError:
            if task in self._interrupted and task.uncancel() == 0:
                raise self._interrupted[task] from None
            raise
        finally:
            del self._deadlines[task]
            if self._interrupted:
                self._interrupted.pop(task, None)

    def end(self) -> None:
        self._ended = True
        for task in self._deadlines:
            self._interrupt(task, stopping())

    def end_oldest(self, refusal: Refusal) -> bool:
        """False if nothing waits."""
        task = next((task for task in self._deadlines if task not in self._interrupted), None)
        if task is not None:
            self._interrupt(task, refusal)
        return task is not None

    def _interrupt(self, task: Task, refusal: Refusal) -> None:
        if self._interrupted.setdefault(task, refusal) is refusal:
            task.cancel()

    def _sweep_soon(self) -> None:
        self._sweeping = True
        self._loop.call_later(_SWEEP_SECONDS, self._sweep)

    def _sweep(self) -> None:
        self._sweeping = False
        now = perf_counter()
        for task in [task for task, deadline in self._deadlines.items() if deadline <= now]:
            self._interrupt(task, self._expired())
        if min(self._deadlines.values(), default=math.inf) < math.inf:
            self._sweep_soon()


class Streams:
    """Open streams of one kind. Between requests they wait in `idle`, so that a stop can end them at once."""

    def __init__(self, limit: int) -> None:
        self.open = 0
        self._limit = limit
        self.idle = Waits(too_late)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        if self.open >= self._limit:
            message = f"the server has its limit of {self._limit} streams open: try again shortly"
            raise Refusal(Status.RESOURCE_EXHAUSTED, message)
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1
