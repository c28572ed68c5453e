"""Whether a canary is better than the live version, by the returns of their traffic. It may be asked at any time."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np

from actserve_evaluation.comparison import (
    FIRST_ROUND,
    PASSING,
    Verdict,
    check_margin,
    default_margin,
    verdict_by_margin,
)
from actserve_evaluation.statistics import Interval, unseen_rate
from actserve_evaluation.traffic.sequential import Difference, difference
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus
from actserve_policy.spaces import Array

_FEWEST_KEYS = 30
_MOST_UNREWARDED = 0.02
_BEYOND_CHANCE = 2.576
"""Standard errors, which chance exceeds at one look in 100."""


@dataclass(frozen=True)
class EpisodeCounts:
    """Of the episodes that the draw gave to one side."""

    scored: int
    gaps: int
    unfinished: int
    mixed: int
    """More than one version answered these."""
    waiting: int
    """These are whole, but began after one that may yet finish."""
    keys: int
    """How many samples the scored episodes are."""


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
    verdict: Verdict = "inconclusive"
    doubt: str | None = None
    """Why the verdict is inconclusive, if not just because the interval is wide."""
    paired: bool = False
    unseen_failure_rate: float | None = None
    candidate_episodes: EpisodeCounts
    baseline_episodes: EpisodeCounts
    periods: list[PeriodResult]
    conditions: dict[str, Any]

    @property
    def passed(self) -> bool:
        return self.verdict in PASSING


def judge_trial(trial: CanaryTrial, margin: float | None = None) -> TrafficComparison:
    check_margin(margin)
    unfair = _rewards_left_out(trial) or _uneven_endings(trial)
    scored = trial.scored
    returns, cells = trial.returns[scored], trial.cells[scored]
    found = difference(returns, cells, trial.keys[scored])
    baseline, candidate = (EpisodeCounts(*_statuses(trial, side), found.keys[side] if found else 0) for side in (0, 1))
    fields: dict[str, Any] = {"margin": margin, "doubt": unfair or _why_too_few(candidate, baseline)}
    if found:
        margin = default_margin(returns[cells & 1 == 0]) if margin is None else margin
        interval = found.confidence_sequence()
        verdict = "better" if interval.low > 0 else verdict_by_margin(interval, margin)
        doubt = unfair or (_too_soon_to_pass(found, margin) if verdict in PASSING else None)
        fields = {"candidate_mean": found.candidate, "baseline_mean": found.baseline, "difference": found.estimate}
        fields |= {"interval": interval, "margin": margin, "unseen_failure_rate": unseen_rate(candidate.keys)}
        fields |= {"verdict": "inconclusive" if doubt else verdict, "doubt": doubt}
    return TrafficComparison(
        candidate=trial.candidate,
        baseline=trial.baseline,
        episodes=len(returns),
        candidate_episodes=candidate,
        baseline_episodes=baseline,
        periods=_periods(trial, returns, cells),
        conditions=trial.conditions,
        **fields,
    )


def _statuses(trial: CanaryTrial, side: int) -> tuple[int, int, int, int, int]:
    own = trial.statuses[trial.cells & 1 == side]
    scored, gaps, unfinished, mixed, waiting, unrewarded = (
        int(np.count_nonzero(own == s.value)) for s in EpisodeStatus
    )
    return scored, gaps + unrewarded, unfinished, mixed, waiting


def _rewards_left_out(trial: CanaryTrial) -> str | None:
    """If callers skip rewards, the episodes that have them all are the short or eventful ones, on both sides."""
    lacking = np.count_nonzero(trial.states == EpisodeStatus.UNREWARDED)
    ended = lacking + np.count_nonzero(trial.states == EpisodeStatus.SCORED)
    if lacking <= _MOST_UNREWARDED * ended:
        return None
    return (
        f"{lacking:,} of {ended:,} finished episodes have a step with no reward. If callers send none for a step that"
        " earns 0, pass `sparse_rewards=True`; if a crash lost them, more episodes will outweigh these"
    )


def _uneven_endings(trial: CanaryTrial) -> str | None:
    """A version that crashes its callers leaves its worst episodes out of its mean."""
    counted = trial.settled & (trial.states != EpisodeStatus.MIXED)
    lost = trial.states[counted] != EpisodeStatus.SCORED
    shares = difference(lost, trial.cells[counted], trial.keys[counted]) if lost.any() else None
    if shares is None or abs(shares.estimate) <= _BEYOND_CHANCE * shares.error:
        return None
    return (
        f"{shares.candidate:.2%} of the episodes of {trial.candidate} are unfinished or have a gap, and"
        f" {shares.baseline:.2%} of those of {trial.baseline}, which is more than chance"
    )


def _too_soon_to_pass(found: Difference, margin: float) -> str | None:
    """A failure that has not shown yet widens no interval. A candidate that is ahead can afford more of them."""
    lead = max(found.estimate, 0)
    needed = max(_FEWEST_KEYS, round(FIRST_ROUND * (margin / (margin + lead) if lead else 1)))
    if min(found.keys) >= needed:
        return None
    return f"one side has {min(found.keys)} keys, and a rare failure may not have shown before {needed}"


def _why_too_few(candidate: EpisodeCounts, baseline: EpisodeCounts) -> str:
    if not any([*vars(candidate).values(), *vars(baseline).values()]):
        return (
            "the canary's draw has assigned no episode to either in the time that was read. One must be live and the"
            " other the canary, and calls need an episode id, and a key or a stream"
        )
    if not any(side.scored + side.gaps + side.waiting + side.mixed for side in (candidate, baseline)):
        return (
            "no episode has finished. The first reward for its last step must say terminated or truncated, even if that"
            " is its only step; or give the episodes' returns in a file"
        )
    return "each side needs scored episodes of two keys in one period"


def _periods(trial: CanaryTrial, returns: Array, cells: Array) -> list[PeriodResult]:
    size = 2 * len(trial.periods)
    counts, sums = (np.bincount(cells, weights, size).reshape(-1, 2).tolist() for weights in (None, returns))
    results = []
    for place, period in enumerate(trial.periods):
        if (own := trial.cells >> 1 == place).any():
            times = trial.starts.min(where=own, initial=np.inf), trial.starts.max(where=own, initial=0)
            first, last = (datetime.fromtimestamp(time, UTC).isoformat(timespec="seconds") for time in times)
            baseline, candidate = (
                total / n if n else None for total, n in zip(sums[place], counts[place], strict=True)
            )
            results.append(PeriodResult(*period, first, last, counts[place][1], counts[place][0], candidate, baseline))
    return results
