"""An evaluation's results as JSON, CSV and text."""

import json
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np

from actserve_cli.tables import number
from actserve_cli.terminal import one_line
from actserve_evaluation.scoring import SHOWN_EPISODES, Evaluation
from actserve_evaluation.summary import Summary
from actserve_policy.spaces import Discrete

_WORST = 3


def as_json(summary: Summary, evaluation: Evaluation) -> str:
    episodes = evaluation.episodes
    each = {"seeds": "seed", "returns": "return", "lengths": "length", "truncated": "truncated"}
    worst = [dict(zip(episodes.dtype.names or (), row, strict=True)) for row in evaluation.ranked()[:_WORST].tolist()]
    record = asdict(summary)
    for name, values in evaluation.measures.items():
        record["info"][name]["values"] = [None if np.isnan(value) else value for value in values.tolist()]
    return json.dumps(record | {"worst": worst} | {key: episodes[field].tolist() for key, field in each.items()})


def csv_row(summary: Summary) -> dict[str, object]:
    row = asdict(summary)
    for name, average in row.pop("info").items():
        row |= {f"info_{name}_{part}": value for part, value in average.items()}
    return row


def table_row(summary: Summary) -> dict[str, str]:
    s = summary
    row = {"policy": s.label, "env": s.env}
    if s.partial:
        row |= {"episodes": f"{s.episodes} of {s.episodes_asked}", "mean return [95%]": "partial: no score"}
    else:
        row |= {"episodes": str(s.episodes), "mean return [95%]": _estimate(s.mean_return, s.mean_low, s.mean_high)}
    row |= {
        "IQM [95%]": _estimate(s.interquartile_mean, s.interquartile_mean_low, s.interquartile_mean_high),
        "worst (seed)": number(s.worst_return) + (f" ({s.worst_seed})" if s.seeded and not s.partial else ""),
        "steps": number(s.mean_length),
        "cut off": "-" if s.truncated_share is None else f"{100 * s.truncated_share:.3g}%",
        "call ms": "-" if s.call_ms_median is None else f"{s.call_ms_median:.2f}",
    }
    return row | {f"{one_line(name)} [95%]": _estimate(a.mean, a.low, a.high) for name, a in s.info.items()}


def _estimate(value: float | None, low: float | None, high: float | None) -> str:
    return number(value) + ("" if low is None or high is None else f" [{number(low)}, {number(high)}]")


def episode_lines(evaluation: Evaluation) -> Iterator[str]:
    """A line for each episode if there are few, or else for the first if it is short. Short ones list actions."""
    info = evaluation.info
    few = len(evaluation.episodes) <= SHOWN_EPISODES
    space = info.action_space
    names = dict(enumerate(info.action_names, space.start)) if isinstance(space, Discrete) else None
    for seed, total, length, truncated in evaluation.episodes[: SHOWN_EPISODES if few else 1].tolist():
        line = episode_sentence(seed, total, length, truncated)
        if names is not None and seed in evaluation.short and evaluation.short[seed].steps:
            yield f"{line}: " + " ".join(
                names.get(step.action, str(step.action)) for step in evaluation.short[seed].steps
            )
        elif few:
            yield line


def episode_sentence(seed: int, total: float, length: int, truncated: bool) -> str:
    ending = ", cut off by the step limit" if truncated else ""
    return f"seed {seed}: return {number(total)} in {length} step{'' if length == 1 else 's'}{ending}"
