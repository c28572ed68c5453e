"""Charts of returns, as PNG files."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import ArrayLike

from actserve_policy.bundle.manifest import History
from actserve_policy.spaces import Array

SMOOTHING = 0.9
BLUE = "#1f5fa8"
PALE = "#b4cdea"
ORANGE = "#d9600b"


@contextlib.contextmanager
def chart(title: str, path: Path, size: tuple[float, float] = (5.2, 3.4)) -> Iterator[Axes]:
    """Axes that are saved when the block ends. No text is read as a formula."""
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=size, dpi=140, layout="constrained")
        axes = figure.add_subplot()
        axes.set_title(title, loc="left", fontsize=11)
        yield axes
        if labels := axes.get_legend_handles_labels()[1]:
            figure.legend(loc="outside lower center", ncols=_columns(labels, size[0]), frameon=False, fontsize=9)
        figure.savefig(path, format="png")


def _columns(labels: list[str], inches: float) -> int:
    """As many legend entries in a row as fit."""
    widths = [0.55 + 0.068 * len(label) for label in labels]
    return len(labels) if sum(widths) <= inches else max(1, int(inches / max(widths)))


def smoothed(values: ArrayLike) -> Array:
    """The exponential moving average, which starts at the first value."""
    raw = np.asarray(values, float).tolist()
    return np.array(list(itertools.accumulate(raw, lambda mean, value: SMOOTHING * mean + (1 - SMOOTHING) * value)))


def _curve(axes: Axes, x: ArrayLike, returns: ArrayLike) -> None:
    axes.plot(x, returns, color=PALE, linewidth=1, marker="." if np.size(returns) <= 30 else "", label="raw")
    axes.plot(x, smoothed(returns), color=BLUE, linewidth=1.8, label=f"smoothed (EMA {SMOOTHING})")


def save_training_curve(history: History, title: str, path: Path) -> None:
    """The returns while learning, raw and smoothed, with the evaluations of greedy play."""
    training = history.training
    evaluation = history.evaluation
    with chart(title, path) as axes:
        if training.steps:
            _curve(axes, training.steps, training.returns)
        if evaluation.steps:
            axes.plot(evaluation.steps, evaluation.returns, "o", color=ORANGE, markersize=3.5, label="greedy play")
        axes.set(xlabel="environment steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)


def save_test_episodes(returns: Array, title: str, path: Path) -> None:
    """The return of each test episode. They are independent, so no line joins them."""
    with chart(title, path) as axes:
        size = 5 if len(returns) <= 300 else 2
        axes.plot(np.arange(1, len(returns) + 1), returns, ".", color=BLUE, alpha=0.6, markersize=size, label="episode")
        axes.axhline(returns.mean(), color=ORANGE, label="mean")
        axes.set(xlabel="test episode", ylabel="return")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.grid(alpha=0.25)


def save_distribution(returns: Array, title: str, path: Path) -> None:
    """How many episodes had each return."""
    values, counts = np.unique(returns, return_counts=True)
    with chart(title, path) as axes:
        gap = np.diff(values).min() if len(values) > 1 else 1.0
        if np.ptp(values) <= 40 * gap:  # a few distinct returns, which bins would merge unevenly
            axes.bar(values, counts, width=0.8 * gap, color=PALE, label="episodes")
            axes.set_xlim(values[0] - 2 * gap, values[-1] + 2 * gap)
            if len(values) <= 5:
                axes.set_xticks(values)
        else:
            axes.hist(returns, bins=25, color=PALE, edgecolor="white", label="episodes")
        axes.axvline(returns.mean(), color=ORANGE, label="mean")
        axes.set(xlabel="return", ylabel="episodes")
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
