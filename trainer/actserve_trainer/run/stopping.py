"""Turns Ctrl-C and SIGTERM into a request to stop, so that a run can keep what it has learnt."""

import contextlib
import logging
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import partial
from types import FrameType

from actserve_evaluation.environments.batched.simulator import Simulator
from actserve_evaluation.environments.instance import Instance
from actserve_evaluation.environments.pool import Stopped

GRACE_SECONDS = 3.0
"""How long after the request a run may still play episodes, to score what it will publish."""

_ENVIRONMENT_CALLS = {method.__code__ for method in (Instance.step, Instance.reset, Simulator.step, Simulator.reset)}

logger = logging.getLogger(__name__)


class StopRequest:
    def __init__(self) -> None:
        self._time = math.inf

    def set(self) -> None:
        self._time = min(self._time, time.monotonic())

    def is_set(self) -> bool:
        return self._time < math.inf

    def is_overdue(self) -> bool:
        return time.monotonic() > self._time + GRACE_SECONDS


@contextlib.contextmanager
def stop_on_signal() -> Iterator[StopRequest]:
    """A request that the first signal sets. A second signal has its usual effect."""
    stop = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    earlier = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    over = threading.Event()
    main = threading.get_ident()

    def restore() -> None:
        for number, handler in earlier.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()
        # From a thread, as the signal may have come in the middle of a write to the same stream.
        threading.Thread(target=follow_up, daemon=True).start()

    def follow_up() -> None:
        logger.info("stopping, once what has been learnt is saved; a second signal ends the run at once")
        while not over.wait(0.5):
            if stop.is_overdue() and sys.platform != "win32":
                signal.pthread_kill(main, signal.SIGURG)

    for number in earlier:
        signal.signal(number, request)
    if sys.platform != "win32":
        urgent = signal.signal(signal.SIGURG, partial(_leave_environment, stop))
    try:
        yield stop
    finally:
        over.set()
        restore()
        if sys.platform != "win32":
            signal.signal(signal.SIGURG, urgent)


def _leave_environment(stop: StopRequest, _: int, frame: FrameType | None) -> None:
    """Interrupts an environment call that hangs in this process. Any other work is left to finish."""
    running = {outer.f_code for outer, _ in traceback.walk_stack(frame)}
    if stop.is_overdue() and running & _ENVIRONMENT_CALLS:
        raise Stopped
