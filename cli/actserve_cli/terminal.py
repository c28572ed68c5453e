"""Results go to stdout, progress and logs to stderr. Neither interprets markup or control codes in users' text."""

import logging
import os
import re

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_ARGUMENT = re.compile(r"`([a-z][a-z_]*)=([^`]*)`")


def with_flags(message: str) -> str:
    """The libraries name an argument as `env=`, `masks=False` or `device="cpu"`. This spells it as a flag."""

    def flag(match: re.Match[str]) -> str:
        name = "from" if match[1] == "start_from" else match[1].replace("_", "-")
        value = (match[2] or "True").strip('"')
        return {"True": f"--{name}", "False": f"--no-{name}"}.get(value, f"--{name} {value}")

    return _ARGUMENT.sub(flag, message)


def printable(text: str) -> str:
    """Escapes control characters. Use it on any text from a bundle, a server or a file."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def error_line(message: str) -> str:
    """Under Compose, a permission error gets a hint: the default ACTSERVE_USER cannot write to the host's folders."""
    if "Permission denied" in message and (user := os.environ.get("ACTSERVE_USER")):
        message += f". The container runs as {user}; to run it as yourself, export ACTSERVE_USER=$(id -u):$(id -g)"
    return f"error: {printable(with_flags(message))}"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        err.print(prefix + printable(with_flags(record.getMessage())))


def show_logs() -> None:
    """Prints what actserve's packages log, above any progress bar."""
    for package in ("policy", "evaluation", "trainer", "client"):
        logger = logging.getLogger(f"actserve_{package}")
        logger.setLevel(logging.INFO)
        logger.handlers = [_Notes()]
        logger.propagate = False
