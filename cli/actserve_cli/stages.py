"""Shows that a job is alive, when it goes through stages of unknown length."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from actserve_cli.terminal import err

_QUIET_SECONDS = 1.5
_LOG_SECONDS = 10


@contextlib.contextmanager
def stages(label: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal. Elsewhere a line for each stage, and one every ten seconds. A quick job is silent."""
    started = time.monotonic()
    ended = threading.Event()
    stage = ""

    def enter(name: str) -> None:
        nonlocal stage
        stage = name

    def show() -> None:
        if ended.wait(_QUIET_SECONDS):
            return
        shown = None
        shown_at = 0.0
        with err.status("") if err.is_terminal else contextlib.nullcontext() as spinner:
            while not ended.wait(0.2):
                seconds = time.monotonic() - started
                line = f"{label}: {stage}, {seconds:.0f} s"
                if spinner:
                    spinner.update(line)
                elif stage != shown or seconds - shown_at >= _LOG_SECONDS:
                    shown = stage
                    shown_at = seconds
                    err.print(line)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield enter
    finally:
        ended.set()
        thread.join()
