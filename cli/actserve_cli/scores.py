"""An evaluation's results as JSON, CSV and text."""

import csv
import json
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from actserve_cli.tables import number, one_line
from actserve_evaluation.scoring import SHOWN_EPISODES, Evaluation
from actserve_evaluation.statistics import interquartile_mean, interquartile_mean_interval, mean_interval
from actserve_policy.spaces import Discrete

Summary: TypeAlias = dict[str, Any]

_WORST = 3
_SCORES = (
    "mean_return",
    "mean_low",
    "mean_high",
    "interquartile_mean",
    "interquartile_mean_low",
    "interquartile_mean_high",
    "worst_return",
    "worst_seed",
    "mean_length",
    "truncated_share",
    "call_ms_median",
    "call_ms_p99",
)


def summarise(evaluation: Evaluation) -> Summary:
    """One flat record. A partial evaluation has no scores."""
    returns, episodes, worst = evaluation.returns, evaluation.episodes, evaluation.ranked()[0]
    scores: Sequence[object] = [None] * len(_SCORES)
    if not evaluation.error:
        scores = (
            float(returns.mean()),
            *(mean_interval(returns) or (None, None)),
            interquartile_mean(returns),
            *(interquartile_mean_interval(returns) or (None, None)),
            float(worst["return"]),
            int(worst["seed"]),
            float(episodes["length"].mean()),
            float(episodes["truncated"].mean()),
            *(round(1000 * float(seconds), 3) for seconds in np.quantile(evaluation.call_seconds, [0.5, 0.99])),
        )
    return {
        "policy": evaluation.info.name,
        "version": evaluation.info.version,
        "env": evaluation.env.id,
        "env_kwargs": dict(evaluation.env.kwargs),
        "seed": evaluation.seeds.start,
        "sample": evaluation.sample,
        "episodes": len(episodes),
        "episodes_asked": len(evaluation.seeds),
        "partial": evaluation.error is not None,
        **dict(zip(_SCORES, scores, strict=True)),
        "error": str(evaluation.error) if evaluation.error else None,
    }


def as_json(summary: Summary, evaluation: Evaluation) -> str:
    episodes = evaluation.episodes
    each = {"seeds": "seed", "returns": "return", "lengths": "length", "truncated": "truncated"}
    worst = [dict(zip(episodes.dtype.names or (), row, strict=True)) for row in evaluation.ranked()[:_WORST].tolist()]
    return json.dumps(summary | {"worst": worst} | {key: episodes[field].tolist() for key, field in each.items()})


def print_csv(summaries: Sequence[Summary]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(summaries[0])
    writer.writerows(map(_cell, summary.values()) for summary in summaries)


def _cell(value: object) -> object:
    if isinstance(value, dict | bool):
        value = json.dumps(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet runs a cell that starts like a formula, also after a semicolon if that is its separator.
    return re.sub(r"(^|;)(?=[\s\"]*[-+=@])", r"\1'", one_line(value))


def table_row(summary: Summary) -> dict[str, str]:
    def estimate(value: str, bounds: str) -> str:
        low, high = summary[f"{bounds}_low"], summary[f"{bounds}_high"]
        return number(summary[value]) + ("" if low is None else f" [{number(low)}, {number(high)}]")

    titles = "episodes", "mean return [95%]", "IQM [95%]", "worst (seed)", "steps", "cut off", "call ms"
    if summary["partial"]:
        cells = [f"{summary['episodes']} of {summary['episodes_asked']}", "partial: no score", *["-"] * 5]
    else:
        cells = [
            str(summary["episodes"]),
            estimate("mean_return", "mean"),
            estimate("interquartile_mean", "interquartile_mean"),
            f"{number(summary['worst_return'])} ({summary['worst_seed']})",
            number(summary["mean_length"]),
            f"{100 * summary['truncated_share']:.3g}%",
            f"{summary['call_ms_median']:.2f}",
        ]
    named = {"policy": f"{summary['policy']}@{summary['version']}", "env": summary["env"]}
    return named | dict(zip(titles, cells, strict=True))


def episode_lines(evaluation: Evaluation) -> Iterator[str]:
    """Each episode if there are few, or else the first if it is short. A short one comes with its actions."""
    info, few = evaluation.info, len(evaluation.episodes) <= SHOWN_EPISODES
    space = info.action_space
    names = dict(enumerate(info.action_names, space.start)) if isinstance(space, Discrete) else None
    for seed, total, length, truncated in evaluation.episodes[: SHOWN_EPISODES if few else 1].tolist():
        line = told(seed, total, length, truncated)
        if names is not None and seed in evaluation.short:
            yield f"{line}: " + " ".join(
                names.get(step.action, str(step.action)) for step in evaluation.short[seed].steps
            )
        elif few:
            yield line


def told(seed: int, total: float, length: int, truncated: bool) -> str:
    ending = ", cut off by the step limit" if truncated else ""
    return f"seed {seed}: return {number(total)} in {length} step{'' if length == 1 else 's'}{ending}"
