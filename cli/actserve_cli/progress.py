"""How far a training run has come."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

import rich.progress

from actserve_cli.terminal import err
from actserve_trainer import Progress


@contextlib.contextmanager
def progress_display(name: str) -> Iterator[Callable[[Progress], None]]:
    """A bar on a terminal. In a log, a line now and then."""
    columns = name, rich.progress.BarColumn(20), rich.progress.TimeRemainingColumn(), "{task.description}"
    with rich.progress.Progress(*columns, console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task("starting", total=1)
        logged = time.monotonic()
        logged_share = 0.0
        first: tuple[float, Progress] | None = None

        def show(progress: Progress) -> None:
            nonlocal logged, logged_share, first
            first = first or (time.monotonic(), progress)
            line = f"{progress.steps:,} steps"
            line += "" if progress.training_return is None else f", training {progress.training_return:.4g}"
            line += "" if progress.best_return is None else f", best greedy {progress.best_return:.4g}"
            bar.update(task, completed=progress.share, description=line)
            has_advanced = progress.share - logged_share >= 0.25 or progress.share == 1 > logged_share
            if bar.disable and (has_advanced or time.monotonic() - logged >= 10):
                err.print(f"{name} {progress.share:4.0%} {line}{_pace(*first, progress)}")
                logged = time.monotonic()
                logged_share = progress.share

        yield show


def _pace(since: float, then: Progress, now: Progress) -> str:
    """Speed and time left, measured from the first report so that start-up and a resumed run's past do not count."""
    if now.share <= then.share:
        return ""
    seconds = time.monotonic() - since
    left = datetime.timedelta(seconds=round(seconds * (1 - now.share) / (now.share - then.share)))
    return f", {(now.steps - then.steps) / seconds:,.0f} steps/s, {left} left"
