"""Runs the `actserve` command. A process takes seconds to import its libraries, so most tests call it in their own."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from actserve_cli.main import main

ROOT = Path(__file__).parent.parent
ACTSERVE = [sys.executable, "-m", "actserve_cli"]

# A shell starts a background job with Ctrl-C ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def environment(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("ACTSERVE_")} | extra


def actserve(*arguments, cwd=".", env=None, status=0):
    """What the command printed, having given this exit status. It changes this process's folder while it runs."""
    words = list(map(str, arguments))
    with (
        contextlib.chdir(cwd),
        mock.patch.dict(os.environ, environment(**(env or {})), clear=True),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        returned = main(words)
    return _checked(subprocess.CompletedProcess(words, returned, stdout.getvalue(), stderr.getvalue()), status)


def actserve_process(*arguments, cwd=None, env=None, status=0):
    """The same in a process of its own, as a user runs it."""
    command = [*ACTSERVE, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(**(env or {})), capture_output=True, text=True)
    return _checked(done, status)


def _checked(done, status):
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done
