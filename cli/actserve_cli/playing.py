"""What the commands that play episodes share: their options, and the display while they play."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, TypeAlias

import rich.progress
from cyclopts import Parameter

from actserve_cli.terminal import err

Env: TypeAlias = Annotated[
    str | None,
    Parameter(
        help="Play on this environment: a gymnasium id, module:Id-v0 or file.py:factory."
        " Default: the one that the policy records, unless that is code."
    ),
]
Seed: TypeAlias = Annotated[int, Parameter(help="Episode i resets with this seed plus i.")]
Sample: TypeAlias = Annotated[bool, Parameter(help="Draw actions, with the episode's seed. Default: greedy actions.")]
Margin: TypeAlias = Annotated[
    float | None,
    Parameter(
        help="How much lower a mean return may be and still pass."
        " Default: 2% of the baseline's mean, or a tenth of its standard deviation if that is more."
    ),
]
PairedEpisodes: TypeAlias = Annotated[
    int | None, Parameter(help="Episodes for each side. Default: from 200 to 20,000, as many as settle it.")
]
Returns: TypeAlias = Annotated[
    Path | None, Parameter(help="Play nothing, and read the returns from this CSV file of version, seed and return.")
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
