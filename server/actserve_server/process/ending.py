"""How a process of the server ends, also when a thread or a task that it needs has died."""

import asyncio
import logging
import os
import signal
import sys
import threading
from collections.abc import Coroutine
from typing import Any, NoReturn

_failed = threading.Event()

logger = logging.getLogger(__name__)


def watch_threads() -> None:
    """From now on, a thread that dies of an exception stops the process."""
    threading.excepthook = lambda death: _stop_for(death.thread.name if death.thread else "thread", death.exc_value)


def vital(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A task that stops the process if it dies of an exception."""

    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and task.exception():
            _stop_for(repr(work), task.exception())

    task = asyncio.create_task(work)
    task.add_done_callback(ended)
    return task


def exit_now() -> NoReturn:
    """Exits without joining threads, which may be busy with a load or a batch that nobody waits for."""
    logging.shutdown()
    sys.stdout.flush()
    os._exit(1 if _failed.is_set() else 0)


def _stop_for(part: str, error: BaseException | None) -> None:
    """An orderly stop: readiness goes down and started calls finish, so that whatever restarts it loses nothing."""
    _failed.set()
    logger.error("a part of the server has died, so it stops", extra={"part": part}, exc_info=error)
    os.kill(os.getpid(), signal.SIGTERM)
