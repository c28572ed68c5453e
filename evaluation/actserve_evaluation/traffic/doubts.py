"""Reasons not to trust a trial's interval, each as a message for the user."""

from datetime import UTC, datetime

import numpy as np

from actserve_evaluation.comparison import FIRST_ROUND
from actserve_evaluation.traffic.sequential import Difference, difference
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus
from actserve_policy.decisions.episodes import Mark
from actserve_policy.decisions.fit import misfit
from actserve_policy.durations import duration_text

FEWEST_KEYS = 30
_BEYOND_CHANCE = 2.576
"""In standard errors: a two-sided test at the 1% level."""
_MOST_OVERDUE = 10
"""If this many rewards are expected, the probability that none comes is 1 in 20,000."""


def side_misfit(trial: CanaryTrial, side: int) -> str | None:
    """Each side must fit the reward rules on its own, or a small canary's faults would drown in the other's traffic."""
    tally = trial.tally(trial.cells & 1 == side)
    problem = misfit(trial.name, tally, trial.rules, trial.models, listed=trial.last_reward is None)
    return problem and f"for {(trial.baseline, trial.candidate)[side]}, {problem}"


def uneven_endings(trial: CanaryTrial) -> str | None:
    """Whether one side loses more episodes. A version that crashes its callers would drop its worst from its mean."""
    counted = trial.settled & (trial.states < EpisodeStatus.WAITING)
    lost = ((trial.states != EpisodeStatus.SCORED) | Mark.SILENT.held(trial.marks))[counted]
    shares = difference(lost, trial.cells[counted], trial.keys[counted]) if lost.any() else None
    if shares is None or abs(shares.estimate) <= _BEYOND_CHANCE * shares.error:
        return None
    return (
        f"{shares.candidate:.2%} of the episodes of {trial.candidate} are unfinished, fell silent or have a gap, and"
        f" {shares.baseline:.2%} of those of {trial.baseline}, which is more than chance"
    )


def stopped_rewards(trial: CanaryTrial) -> str | None:
    """Whether rewards have stopped arriving while decisions go on."""
    if trial.last_reward is None or not len(trial.starts):
        return None
    due = trial.starts.max() - min(trial.patience, trial.rules.window or np.inf)
    overdue = np.count_nonzero((trial.starts > trial.last_reward) & (trial.starts < due))
    if overdue and not trial.last_reward:
        return "no reward has come yet. Until one does, silence cannot be told from a feed that does not work"
    rewarded = Mark.REWARDED.held(trial.marks)[trial.starts <= trial.last_reward]
    if overdue * (rewarded.mean() if len(rewarded) else 1) < _MOST_OVERDUE:
        return None
    return (
        f"no reward has come since {datetime.fromtimestamp(trial.last_reward, UTC):%Y-%m-%d %H:%M:%S} UTC, though"
        f" {overdue:,} later episodes have had time for one. See that callers still report them"
    )


def too_soon_to_pass(found: Difference, margin: float) -> str | None:
    """A rare failure that has not occurred yet widens no interval, so passing needs enough keys: fewer with a lead."""
    lead = max(found.estimate, 0)
    needed = max(FEWEST_KEYS, round(FIRST_ROUND * (margin / (margin + lead) if lead else 1)))
    if min(found.keys) >= needed:
        return None
    return f"one side has {min(found.keys)} keys, and a rare failure may not have shown before {needed}"


def why_no_figures(trial: CanaryTrial) -> str:
    if not len(trial.states):
        return (
            "the canary's draw has assigned no episode to either in the time that was read. One must be live and the"
            " other the canary, and calls need an episode id, and a key or a stream"
        )
    if (trial.states == EpisodeStatus.UNFINISHED).all():
        return (
            "no episode has finished. A reward for its last step must say terminated or truncated, unless each decision"
            f" is an episode and you run `actserve rewards {trial.name} --one-step`; or give the returns in a file"
        )
    if trial.rules.window and (trial.states == EpisodeStatus.WAITING).all():
        return f"no episode's window of {duration_text(trial.rules.window)} has closed, going by the newest reward"
    return "each side needs scored episodes of two keys in one period"
