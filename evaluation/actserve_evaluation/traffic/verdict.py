"""Whether a canary is better than the live version, by the returns of their traffic. It may be asked at any time."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from actserve_evaluation.comparison import PASSING, Verdict, verdict_by_margin
from actserve_evaluation.margins import Margin, check_margin, margin_in_returns
from actserve_evaluation.statistics import Interval, unseen_rate
from actserve_evaluation.traffic.doubts import (
    side_misfit,
    stopped_rewards,
    too_soon_to_pass,
    uneven_endings,
    why_no_figures,
)
from actserve_evaluation.traffic.groups import GroupResult, group_results
from actserve_evaluation.traffic.sequential import difference
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus
from actserve_policy.decisions.episodes import Mark
from actserve_policy.spaces import Array


@dataclass(frozen=True)
class EpisodeCounts:
    """Counts of the episodes that the canary's draw gave to one side."""

    scored: int
    gaps: int
    unfinished: int
    mixed: int
    """More than one version answered these."""
    waiting: int
    """Their window is still open, or they are whole but began after one that may yet finish."""
    keys: int
    """The distinct keys of the scored episodes, which is the sample size."""
    silent: int
    """Scored episodes that were truncated, as nothing came for a whole window."""
    late: int
    """Scored episodes with a reward that came after the window, and was not counted."""


@dataclass(frozen=True)
class PeriodResult:
    release: int
    percent: float
    first_episode: str
    last_episode: str
    candidate_episodes: int
    baseline_episodes: int
    candidate_mean: float | None
    baseline_mean: float | None


@dataclass(frozen=True, kw_only=True)
class TrafficComparison:
    """The fields that a `Comparison` has mean the same. The figures are None until each side has two keys."""

    candidate: str
    baseline: str
    episodes: int
    """The scored ones, of both sides."""
    candidate_mean: float | None = None
    baseline_mean: float | None = None
    difference: float | None = None
    interval: Interval | None = None
    margin: float | None = None
    margin_given: bool
    verdict: Verdict = "inconclusive"
    doubt: str | None = None
    """Why the verdict is inconclusive, if not just because the interval is wide."""
    blocked: bool = False
    """Whether more traffic is unlikely to help: the log does not fit the reward rules, or rewards have stopped."""
    paired: bool = False
    unseen_failure_rate: float | None = None
    candidate_episodes: EpisodeCounts
    baseline_episodes: EpisodeCounts
    periods: list[PeriodResult]
    by: str | None = None
    groups: list[GroupResult] = field(default_factory=list)
    """For a person to read. They do not affect the verdict."""
    conditions: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING


def judge_trial(trial: CanaryTrial, margin: Margin = None) -> TrafficComparison:
    check_margin(margin)
    returns = trial.returns[trial.scored]
    cells = trial.cells[trial.scored]
    found = difference(returns, cells, trial.keys[trial.scored])
    uneven = uneven_endings(trial)
    misfit = side_misfit(trial, 0)
    if not misfit and (misfit := side_misfit(trial, 1)):
        misfit = uneven or misfit  # if the candidate alone loses episodes, it is at fault and not the rules
    stopped = stopped_rewards(trial)
    undecided = TrafficComparison(
        candidate=trial.candidate,
        baseline=trial.baseline,
        episodes=len(returns),
        margin_given=margin is not None,
        blocked=bool(misfit or stopped),
        candidate_episodes=_counts(trial, 1, found.keys[1] if found else 0),
        baseline_episodes=_counts(trial, 0, found.keys[0] if found else 0),
        periods=_periods(trial, returns, cells),
        by=trial.by.name if trial.by else None,
        groups=[] if misfit or stopped else group_results(trial),
        conditions=trial.conditions,
    )
    if found is None:
        return replace(undecided, doubt=misfit or stopped or uneven or why_no_figures(trial))

    allowed = margin_in_returns(margin, returns[cells & 1 == 0])
    interval = found.confidence_sequence()
    verdict = "better" if interval.low > 0 else verdict_by_margin(interval, allowed, margin is not None)
    doubt = misfit
    if verdict != "worse":
        doubt = doubt or stopped or uneven
    if verdict == "within margin" and not returns.any():
        doubt = doubt or "every return is 0 so far, which does not show that the two are alike"
    if verdict in PASSING:
        doubt = doubt or too_soon_to_pass(found, allowed)
    return replace(
        undecided,
        candidate_mean=found.candidate,
        baseline_mean=found.baseline,
        difference=found.estimate,
        interval=interval,
        margin=allowed,
        verdict="inconclusive" if doubt else verdict,
        doubt=doubt,
        unseen_failure_rate=unseen_rate(found.keys[1]),
    )


def _counts(trial: CanaryTrial, side: int, keys: int) -> EpisodeCounts:
    own = trial.cells & 1 == side
    by_status = np.bincount(trial.statuses[own], minlength=len(EpisodeStatus)).tolist()
    return EpisodeCounts(
        scored=by_status[EpisodeStatus.SCORED],
        gaps=by_status[EpisodeStatus.GAP],
        unfinished=by_status[EpisodeStatus.UNFINISHED],
        mixed=by_status[EpisodeStatus.MIXED],
        waiting=by_status[EpisodeStatus.WAITING],
        keys=keys,
        silent=int(np.count_nonzero(own & trial.scored & Mark.SILENT.held(trial.marks))),
        late=int(np.count_nonzero(own & trial.scored & Mark.LATE.held(trial.marks))),
    )


def _periods(trial: CanaryTrial, returns: Array, cells: Array) -> list[PeriodResult]:
    size = 2 * len(trial.periods)
    counts, sums = (np.bincount(cells, weights, size).reshape(-1, 2).tolist() for weights in (None, returns))
    results = []
    for index, period in enumerate(trial.periods):
        if (own := trial.cells >> 1 == index).any():
            times = trial.starts.min(where=own, initial=np.inf), trial.starts.max(where=own, initial=0)
            first, last = (datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds") for time in times)
            baseline_episodes, candidate_episodes = counts[index]
            baseline_sum, candidate_sum = sums[index]
            results.append(
                PeriodResult(
                    release=period.release,
                    percent=period.percent,
                    first_episode=first,
                    last_episode=last,
                    candidate_episodes=candidate_episodes,
                    baseline_episodes=baseline_episodes,
                    candidate_mean=candidate_sum / candidate_episodes if candidate_episodes else None,
                    baseline_mean=baseline_sum / baseline_episodes if baseline_episodes else None,
                )
            )
    return results
