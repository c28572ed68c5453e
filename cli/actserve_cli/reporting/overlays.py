"""Charts that lay versions and baselines over each other."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import EngFormatter, PercentFormatter

from actserve_cli.plots import BLUE, ORANGE, chart
from actserve_cli.terminal import one_line
from actserve_evaluation.scoring import Evaluation
from actserve_evaluation.statistics import mean_interval
from actserve_policy.bundle.manifest import History
from actserve_policy.spaces import Array

_COLORS = BLUE, ORANGE, "#1b8a5a", "#9a4fb5", "#b3261e", "#8a6d00"
_GREYS = "#3a3f47", "#8b939e"
_LONGEST_LABEL = 32


class ScoredPolicy(NamedTuple):
    label: str
    evaluation: Evaluation
    history: History | None


def charts(sides: Sequence[ScoredPolicy]) -> Iterator[tuple[str, str, Callable[[Path], None]]]:
    """Each chart's name, its caption, and what saves it."""
    styles = _styles(sides)
    returns = [side.evaluation.returns for side in sides]
    yield "means", "Mean returns, with 95% intervals.", partial(_save_means, "mean return", returns, styles)
    caption = "The share of episodes that reach each return. Further right is better, and the top left shows the worst."
    yield "returns", caption, partial(save_shares, returns, styles)
    if any(side.history and side.history.evaluation.steps for side in sides):
        caption = "Greedy play in the course of training, against each baseline's mean."
        yield "training", caption, partial(_save_training, sides, styles)
    for number, name in enumerate(sides[0].evaluation.measures, 1):
        values = [side.evaluation.measures[name] for side in sides]
        known = [each[~np.isnan(each)] for each in values]
        if any(map(len, known)):
            yield f"info-{number}", f"{name} from info, with 95% intervals.", partial(_save_means, name, known, styles)


def _styles(sides: Sequence[ScoredPolicy]) -> list[dict[str, Any]]:
    """One look for each side, in every chart."""
    policies = cycle(product(("-", "-."), _COLORS))
    baselines = cycle(product(("--", ":"), _GREYS))
    looks = [next(baselines if side.evaluation.baseline else policies) for side in sides]
    return [
        {"label": _short(side.label), "linestyle": line, "color": color}
        for side, (line, color) in zip(sides, looks, strict=True)
    ]


def _short(label: str) -> str:
    text = one_line(label)
    text = text if len(text) <= _LONGEST_LABEL else f"…{text[1 - _LONGEST_LABEL :]}"
    return f" {text}" if text.startswith("_") else text  # a legend leaves out labels that start with _


def _save_means(what: str, samples: Sequence[Array], styles: Sequence[dict[str, Any]], path: Path) -> None:
    with chart(_short(what), path, (5.2, max(3.4, 0.8 + 0.3 * len(samples)))) as axes:
        for row, (sample, style) in enumerate(zip(samples, styles, strict=True)):
            if interval := mean_interval(sample):
                axes.hlines(row, *interval, color=style["color"], linewidth=2.2)
            if len(sample):
                axes.plot(sample.mean(), row, "o", color=style["color"])
        axes.set_yticks(range(len(styles)), [style["label"] for style in styles], fontsize=9)
        axes.set_ylim(len(styles) - 0.5, -0.5)
        axes.locator_params(axis="x", nbins=5)
        axes.grid(axis="x", alpha=0.25)


def save_shares(samples: Sequence[Array], styles: Sequence[dict[str, Any]], path: Path) -> None:
    low = min(map(np.min, samples))
    high = max(map(np.max, samples))
    room = 0.03 * (high - low) or 1
    with chart("returns", path) as axes:
        for sample, style in zip(samples, styles, strict=True):
            values, counts = np.unique(sample, return_counts=True)
            above = 1 - counts.cumsum() / len(sample)
            axes.step([low - room, *values, high + room], [1, *above, 0], where="post", linewidth=1.6, **style)
        axes.set(xlabel="return", ylabel="episodes with at least that")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(alpha=0.25)


def _save_training(sides: Sequence[ScoredPolicy], styles: Sequence[dict[str, Any]], path: Path) -> None:
    with chart("training", path) as axes:
        for side, style in zip(sides, styles, strict=True):
            if side.evaluation.baseline:
                axes.axhline(side.evaluation.returns.mean(), linewidth=1.4, **style)
            elif side.history and (curve := side.history.evaluation).steps:
                axes.plot(curve.steps, curve.returns, marker=".", markersize=4, linewidth=1.4, **style)
        axes.set(xlabel="environment steps", ylabel="return")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
