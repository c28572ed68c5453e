"""`actserve sweep`."""

import json
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from actserve_cli.extras import needs
from actserve_cli.gate_terms import GateTerms
from actserve_cli.options import DEFAULT_MODELS, Concurrency, Models, WorkDir
from actserve_cli.publishing import announce
from actserve_cli.tables import number, print_table
from actserve_cli.terminal import err, out, printable, show_logs
from actserve_policy.errors import ActserveError
from actserve_policy.store import Store

if TYPE_CHECKING:
    from actserve_trainer.sweeps import Ranked

_MOST_SHOWN = 25


def sweep(
    file: Path,
    /,
    *,
    models: Models = DEFAULT_MODELS,
    workers: int | None = None,
    ray: str | None = None,
    concurrency: Concurrency = None,
    promote: bool = False,
    work_dir: WorkDir = None,
) -> int:
    """Search settings over several seeds, and publish the winner. Run it again to go on after an interruption.

    Parameters
    ----------
    file
        A TOML file with algorithm, env and a [search] table.
    workers
        Local processes. Default: one for each core, or one if the trials use a GPU.
    ray
        The address of a Ray cluster to run the trials on instead: HOST:PORT of its head, or auto.
    promote
        Make the winner live if it is no worse than the live version.
    """
    show_logs()
    store = Store(models)
    try:
        with needs("ray" if ray else "trainer"):
            from actserve_trainer import sweeps

            swept = sweeps.sweep(
                file,
                models=models,
                workers=workers,
                ray=ray,
                concurrency=concurrency,
                work_dir=work_dir,
                on_progress=_show_progress,
            )
    except KeyboardInterrupt:
        raise ActserveError("interrupted. Finished trials are kept: run the same command to go on") from None
    shown = swept.ranking[:_MOST_SHOWN]
    print_table([_row(rank, ranked) for rank, ranked in enumerate(shown, 1)])
    _plot(shown, f"{swept.name}: settings by score", swept.folder / "ranking.png")
    out.print(printable(f"all {len(swept.ranking)} combinations: {swept.folder / 'results.json'}"))
    out.print(printable(f"plot: {swept.folder / 'ranking.png'}"))
    score = swept.score
    out.print(f"the winner's seed {swept.seed} scores {number(score.mean_return)} over {score.episodes:,} new episodes")
    return announce(
        store, swept.name, swept.version, {}, promote=promote, terms=GateTerms(env=swept.env, concurrency=concurrency)
    )


def _show_progress(done: int, total: int) -> None:
    if done * 20 // total > (done - 1) * 20 // total:
        err.print(f"{done} of {total} trials")


def _values(ranked: "Ranked") -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in ranked.settings.items()}


def _row(rank: int, ranked: "Ranked") -> dict[str, str]:
    mean = ranked.interquartile_mean
    interval = ranked.interval
    return {
        "rank": str(rank),
        **_values(ranked),
        "interquartile mean": "-" if mean is None else number(mean),
        "95% interval": f"{number(interval.low)} to {number(interval.high)}" if interval else "-",
        "failed": str(len(ranked.failures)),
    }


def _plot(ranking: list["Ranked"], title: str, path: Path) -> None:
    from actserve_cli.plots import BLUE, ORANGE, PALE, chart

    scored = [(row, ranked) for row, ranked in enumerate(ranking) if ranked.scores]
    spans = [(row, *ranked.interval) for row, ranked in scored if ranked.interval]
    with chart(title, path, (7.5, 1.8 + 0.3 * len(ranking))) as axes:
        seeds = [(score, row) for row, ranked in scored for score in ranked.scores.values()]
        axes.plot(*zip(*seeds, strict=True), "o", color=PALE, markersize=5, label="one seed")
        if spans:
            axes.hlines(*zip(*spans, strict=True), color=BLUE, zorder=3, label="95% interval")
        means = [(ranked.interquartile_mean, row) for row, ranked in scored]
        axes.plot(*zip(*means, strict=True), "D", color=ORANGE, markersize=5, zorder=4, label="interquartile mean")
        axes.set_yticks(range(len(ranking)), [", ".join(_values(ranked).values()) for ranked in ranking], fontsize=9)
        axes.set_ylabel(textwrap.fill(", ".join(ranking[0].settings), 20 + 3 * len(ranking)), fontsize=9)
        axes.set(xlabel="mean return", ylim=(len(ranking) - 0.5, -0.5))
        axes.grid(alpha=0.25)
