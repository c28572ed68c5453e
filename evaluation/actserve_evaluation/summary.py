"""An evaluation as one flat record."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from actserve_evaluation.scoring import Evaluation
from actserve_evaluation.statistics import interquartile_mean, interquartile_mean_interval, mean_interval
from actserve_policy.spaces import Array


@dataclass(frozen=True)
class Average:
    """The mean of a number from `info`, over the episodes that gave it."""

    mean: float | None = None
    low: float | None = None
    high: float | None = None
    episodes: int = 0


@dataclass(frozen=True)
class Summary:
    """`low` and `high` bound 95% intervals. A partial evaluation has no scores."""

    policy: str
    version: int | None
    """None for a baseline."""
    env: str
    env_kwargs: dict[str, Any]
    seed: int
    sample: bool
    episodes: int
    episodes_asked: int
    partial: bool
    mean_return: float | None = None
    mean_low: float | None = None
    mean_high: float | None = None
    interquartile_mean: float | None = None
    interquartile_mean_low: float | None = None
    interquartile_mean_high: float | None = None
    worst_return: float | None = None
    worst_seed: int | None = None
    mean_length: float | None = None
    truncated_share: float | None = None
    call_ms_median: float | None = None
    call_ms_p99: float | None = None
    error: str | None = None
    seeded: bool = True
    """Whether a seed plays its episode again."""
    info: dict[str, Average] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return self.policy if self.version is None else f"{self.policy}@{self.version}"


def summarise(evaluation: Evaluation) -> Summary:
    returns = evaluation.returns
    episodes = evaluation.episodes
    worst = evaluation.ranked()[0]
    summary = Summary(
        policy=evaluation.baseline or evaluation.info.name,
        version=None if evaluation.baseline else evaluation.info.version,
        env=evaluation.env.id,
        env_kwargs=dict(evaluation.env.kwargs),
        seed=evaluation.seeds.start,
        sample=evaluation.sample,
        episodes=len(episodes),
        episodes_asked=len(evaluation.seeds),
        partial=evaluation.error is not None,
        seeded=evaluation.checked.seeded,
        info=dict.fromkeys(evaluation.measures, Average()),
    )
    if evaluation.error:
        return replace(summary, error=str(evaluation.error))
    mean = _average(returns)
    middle = interquartile_mean_interval(returns)
    median_ms, p99_ms = (
        round(1000 * float(seconds), 3) for seconds in np.quantile(evaluation.call_seconds, [0.5, 0.99])
    )
    return replace(
        summary,
        mean_return=mean.mean,
        mean_low=mean.low,
        mean_high=mean.high,
        interquartile_mean=interquartile_mean(returns),
        interquartile_mean_low=middle.low if middle else None,
        interquartile_mean_high=middle.high if middle else None,
        worst_return=float(worst["return"]),
        worst_seed=int(worst["seed"]),
        mean_length=float(episodes["length"].mean()),
        truncated_share=float(episodes["truncated"].mean()),
        call_ms_median=median_ms,
        call_ms_p99=p99_ms,
        info={name: _average(values[~np.isnan(values)]) for name, values in evaluation.measures.items()},
    )


def _average(values: Array) -> Average:
    if not len(values):
        return Average()
    low, high = mean_interval(values) or (None, None)
    return Average(float(values.mean()), low, high, len(values))
