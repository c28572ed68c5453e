"""The report on a canary's trial: the verdict, and both versions' returns over time."""

from datetime import UTC
from pathlib import Path

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from actserve_cli import verdicts
from actserve_cli.headlines import headline
from actserve_cli.plots import BLUE, ORANGE, chart
from actserve_cli.reporting.overlays import save_shares
from actserve_cli.reporting.pages import Picture, write_page
from actserve_evaluation.traffic.timeline import differences_so_far, mean_returns, return_quantiles
from actserve_evaluation.traffic.trial import CanaryTrial
from actserve_evaluation.traffic.verdict import TrafficComparison
from actserve_policy.spaces import Array

_GREY = "#556070"


def write_report(folder: Path, trial: CanaryTrial, comparison: TrafficComparison) -> Path:
    pictures = []
    styles = [{"label": trial.baseline, "color": BLUE}, {"label": trial.candidate, "color": ORANGE}]
    if comparison.episodes and not comparison.blocked:
        caption = "Mean returns, by when the episodes began. Each period is marked with the canary's share."
        pictures.append(Picture(folder / "returns-over-time.png", caption))
        _save_returns(trial, styles, pictures[-1].path)
    if comparison.interval and comparison.margin is not None and not comparison.blocked:
        caption = f"{trial.candidate} minus {trial.baseline}, from the episodes begun so far, with the interval."
        pictures.append(Picture(folder / "difference.png", caption))
        _save_difference(trial, comparison.margin, pictures[-1].path)
        caption = "The share of episodes that reach each return, in periods weighed alike. Further right is better."
        pictures.append(Picture(folder / "returns.png", caption))
        save_shares([return_quantiles(trial, side) for side in (0, 1)], styles, pictures[-1].path)
    return write_page(
        folder,
        "canary",
        comparison=comparison,
        headline=headline(comparison),
        fields=verdicts.traffic_fields(comparison),
        pictures=pictures,
        sides=verdicts.side_rows(comparison),
        periods=[] if comparison.blocked else verdicts.period_rows(comparison),
    )


def _save_returns(trial: CanaryTrial, styles: list[dict[str, str]], path: Path) -> None:
    with chart("returns over time", path) as axes:
        for i, (period, edges, means) in enumerate(mean_returns(trial)):
            for own, style in zip(means.T, styles, strict=True):
                label = None if i else style["label"]
                axes.plot(
                    _dates((edges[1:] + edges[:-1]) / 2), own, "o-", markersize=3, color=style["color"], label=label
                )
            axes.axvline(_dates(edges[0]).item(), color=_GREY, linewidth=0.7, linestyle=":")
            place = _dates(edges[0]).item(), 1
            axes.annotate(
                f" {period.percent:g}%", place, xycoords=("data", "axes fraction"), va="top", color=_GREY, size=9
            )
        axes.margins(y=0.15)
        _label(axes, trial, "mean return")


def _save_difference(trial: CanaryTrial, margin: float, path: Path) -> None:
    times, estimates, intervals = zip(*differences_so_far(trial), strict=True)
    low, high = np.transpose(intervals)
    with chart("difference so far", path) as axes:
        axes.fill_between(_dates(times), low, high, color=ORANGE, alpha=0.2, linewidth=0, label="95% interval")
        axes.plot(_dates(times), estimates, "o-", markersize=3, color=ORANGE, label="difference")
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.axhline(-margin, color=_GREY, linestyle="--", label="−margin")
        reach = 10 * max(margin, *np.abs(estimates))  # limits the axis: early intervals can be vast
        bottom = min(max(low[-1], -reach), -margin, *estimates)
        top = max(min(high[-1], reach), 0, *estimates)
        room = 0.5 * (top - bottom) or 1
        axes.set_ylim(bottom - room, top + room)
        _label(axes, trial, "return")


def _label(axes: Axes, trial: CanaryTrial, what: str) -> None:
    first = trial.starts.min()
    last = trial.starts.max()
    room = max(0.03 * (last - first), 1)
    axes.set_xlim(*_dates([first - room, last + room]))
    ticks = dates.AutoDateLocator(UTC, minticks=3, maxticks=7)  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(ticks)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(ticks, UTC))  # type: ignore[no-untyped-call]
    axes.set(xlabel="UTC", ylabel=what)
    axes.grid(alpha=0.25)


def _dates(seconds: ArrayLike) -> Array:
    return np.multiply(seconds, 1e6).astype("datetime64[us]")
