"""Results go to stdout, progress and logs to stderr. Users' text stays text in both."""

import logging
import re

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would obey. For any text from a bundle, a server or a file."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        err.print(prefix + printable(record.getMessage()))


def show_logs() -> None:
    """Prints what actserve's packages log, above any progress bar."""
    for package in ("policy", "evaluation", "trainer", "client"):
        logger = logging.getLogger(f"actserve_{package}")
        logger.setLevel(logging.INFO)
        logger.handlers = [_Notes()]
        logger.propagate = False
