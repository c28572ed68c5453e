"""Retries with backoff, and hedged requests, for buckets."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import TypeVar

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_MOST_HEDGES = 16

T = TypeVar("T")


def attempts(seconds: float) -> Iterator[None]:
    """Yields once for each attempt, for `seconds` but at least twice, with exponential backoff and jitter."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE
    yield
    while True:
        time.sleep(random.uniform(pause / 2, pause))
        yield
        if time.monotonic() >= deadline:
            return
        pause = min(2 * pause, _LONGEST_PAUSE)


def hedged(request: Callable[[], T], seconds: float, on_silence: Callable[[], None] = lambda: None) -> T:
    """Sends the request again after each `seconds` with no answer, and takes the first result or error.

    The others are left running, so it must do no harm if one of them takes effect much later.
    """
    sent: list[Future[T]] = []
    while True:
        if len(sent) < _MOST_HEDGES:
            sent.append(_started(request))
        done, _ = wait(sent, seconds, FIRST_COMPLETED)
        if done:
            return done.pop().result()
        on_silence()


def _started(request: Callable[[], T]) -> Future[T]:
    """On a thread of its own, as an executor's would hold up the exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="request", daemon=True).start()
    return outcome
