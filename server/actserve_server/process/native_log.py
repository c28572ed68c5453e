"""Passes h2corn's errors to our log. It writes them to stderr with no timestamp, and reports disconnects as errors."""

import faulthandler
import json
import logging
import os
import sys
import threading
from typing import TextIO

_ITS_ERROR = '{"level":"error","event":'
_CALLER_LEFT = {
    "connection writer was closed",
    "stream channel was closed",
    "ASGI app returned before starting the response",
    "ASGI app returned before completing the response",
}

logger = logging.getLogger(__name__)


def relay_native_errors() -> None:
    """Redirects file descriptor 2 to a pipe that a thread reads. Python and faulthandler keep the real stderr."""
    real = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    for handler in logging.root.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
            handler.setStream(real)
    sys.stderr = real
    faulthandler.enable(real)
    reading, writing = os.pipe()
    os.dup2(writing, 2)
    os.close(writing)
    lines = os.fdopen(reading, errors="backslashreplace")
    threading.Thread(target=_relay, args=(lines, real), name="stderr", daemon=True).start()


def _relay(lines: TextIO, real: TextIO) -> None:
    for line in lines:
        try:
            fields = json.loads(line) if line.startswith(_ITS_ERROR) else None
        except ValueError:
            fields = None
        if fields is None:
            real.write(line)
        elif (problem := fields.get("detail", fields["event"])) not in _CALLER_LEFT:
            logger.error("the HTTP server met an error", extra={"problem": problem})
