"""What the commands that play episodes share: their options, and the display while they play."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, TypeAlias

import rich.progress
from cyclopts import Parameter

from actserve_cli.terminal import err

Env: TypeAlias = Annotated[
    str | None,
    Parameter(
        help="Play on this environment: a gymnasium id, module:Id-v0, envpool:Id-v0 or file.py:factory."
        " Default: the one that the policy records, unless that is a file or module, which you must name again."
    ),
]
Seed: TypeAlias = Annotated[int, Parameter(help="Episode i resets with this seed plus i.")]
Sample: TypeAlias = Annotated[
    bool | None,
    Parameter(
        negative="--no-sample",
        help="Draw actions, with the episode's seed. Default: greedy actions, except in most games with opposed sides.",
    ),
]


@contextlib.contextmanager
def playing(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal, moved by (finished, planned) episodes. What environments print stays out of the results."""
    columns = label, rich.progress.BarColumn(20), rich.progress.MofNCompleteColumn(), "episodes"
    bar = rich.progress.Progress(
        *columns, rich.progress.TimeRemainingColumn(), console=err, transient=True, disable=not err.is_terminal
    )
    with contextlib.redirect_stdout(sys.stderr), bar:
        task = bar.add_task("", total=None)
        yield lambda finished, planned: bar.update(task, completed=finished, total=planned)
