"""What a case is, how it is timed, and when its time grows faster than its input."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.figures import report
from tests.commands import ACTSERVE, environment

_REPEAT_SECONDS = 0.05


class Case(NamedTuple):
    name: str
    unit: str
    usual: int | None
    """None for a case that has no input."""
    prepare: Callable
    """Given a size, in an empty working folder: a generator that makes the input, and yields what is to be timed."""
    repeat: bool
    """Whether it is a quick call that can be made again and again, of which the first is not counted."""


class Cases(list):
    def add(self, name, usual=None, unit="", *, repeat=False):
        def register(prepare):
            self.append(Case(name, unit, usual, prepare, repeat))
            return prepare

        return register

    def command(self, line, usual=None, unit="", given=lambda size: None, says=lambda size: ""):
        """`actserve LINE`, with the size for {n}. `given(size)` makes its input, and it must print `says(size)`."""

        @self.add(f"actserve {line}".replace("{n}", "N"), usual, unit)
        def prepare(size):
            def run():
                printed = actserve(*line.format(n=size).split())
                assert says(size) in printed, printed

            given(size)
            yield run


def actserve(*arguments, **variables):
    """Status 3 is a verdict, and no failure."""
    done = subprocess.run([*ACTSERVE, *arguments], env=environment(**variables), capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr
    return done.stdout


def grows_faster(small, usual, large):
    """Whether a unit of input costs over twice as much from the usual size up as below it.

    Differences leave out start-up. One below a tenth of the whole is within the noise, and counts as a tenth.
    """
    return (large - usual) / 10 > 2 * max(usual - small, usual / 10)


def measure(case):
    """Prints the case's line. False if it failed."""
    sizes = [case.usual // 10, case.usual, case.usual * 10] if case.usual else [None]
    try:
        if case.usual and " train " in case.name:
            _time(case, sizes[0])  # or the smallest size alone would pay for compiling and tracing
        seconds, cpu = zip(*(_time(case, size) for size in sizes), strict=True)
    except Exception:
        report(case.name, f"FAILED\n{traceback.format_exc()}")
        return False
    figure = " / ".join(map(_duration, seconds))
    figure += f" for {' / '.join(f'{size:,}' for size in sizes)} {case.unit}" if case.usual else ""
    figure += f" (CPU {' / '.join(map(_duration, cpu))})"
    faster = bool(case.usual) and grows_faster(*seconds)
    report(case.name, figure + (", GROWS FASTER THAN ITS INPUT" if faster else ""))
    return True


def _time(case, size):
    """Seconds, and CPU seconds of this process and of the commands that it runs, but not of a server."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.contextmanager(case.prepare)(size) as work,
    ):
        if case.repeat:
            work()
        seconds = []
        cpu = _cpu()
        while not seconds or (case.repeat and sum(seconds) < _REPEAT_SECONDS):
            began = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - began)
        return statistics.median(seconds), (_cpu() - cpu) / len(seconds)


def _cpu():
    return time.process_time() + os.times().children_user + os.times().children_system


def _duration(seconds):
    scale, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 0.9995e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"
