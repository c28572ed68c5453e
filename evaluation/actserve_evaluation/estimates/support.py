"""The overlap check: whether the logged policy has tried what the target would do, and how much it has missed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actserve_evaluation.estimates.weighting import Weighted
from actserve_policy.errors import InvalidInput, listed

FEWEST_SAMPLES = 50
_MOST_UNTRIED = 0.01
_MOST_BLIND = 0.05
_MOST_WEIGHT_ERROR = 0.1
_RAREST = 10
_MISSED_BY_CHANCE = 3
"""The rule of three: an event that is expected three times is still absent from one log in twenty."""


class CannotTell(InvalidInput):
    """The log can give no estimate. The message says why."""


class Unseen(NamedTuple):
    """Shares of the target's episodes that the log says nothing about."""

    known: float
    possible: float
    """A further share that may be missing by chance."""


def unseen_share(weighted: Weighted, choice_names: Sequence[str], continuous: bool) -> Unseen:
    """Raises `CannotTell` if the share is too large. `choice_names` has a name for each column of the action mask."""
    untried = _untried_share(weighted, choice_names)
    blind = 0.0 if continuous else _blind_share(weighted)
    if blind > _MOST_BLIND:
        raise CannotTell(
            f"in {min(blind, 1):.0%} of the episodes it would take an action that was never tried there: the logged"
            " policy took another, with a probability of 1 or nearly 1"
        )
    if weighted.effective_samples < FEWEST_SAMPLES:
        raise CannotTell(_too_few_samples(weighted))

    # Correct importance weights average 1. A shortfall is the share of actions that the log never shows.
    mean = float(weighted.weights.mean())
    error = weighted.standard_error(weighted.weights)
    if abs(mean - 1) > max(_MOST_WEIGHT_ERROR, 3 * error):
        cause = "too small" if mean > 1 else "too large, or many of its actions were never or hardly ever tried"
        raise CannotTell(
            f"the importance weights have a mean of {mean:.3g}, where 1 is expected: the logged probabilities are"
            f" {cause}"
        )
    known = max(untried, blind, 1 - mean if 1 - mean > 2 * error else 0)
    return Unseen(known, possible=min(max(1 - mean + 2 * error - known, 0), _missed_by_chance(weighted, continuous)))


def _missed_by_chance(weighted: Weighted, continuous: bool) -> float:
    """A bound on the share of actions that are rarer than any in the log.

    If the rarest few logged actions are equally rare, the logged policy has a floor under its probabilities, and the
    bound is 0.
    """
    steps = weighted.steps
    rarities = np.sort((steps.target_log_probs if continuous else 0) - steps.logged_log_probs)[-_RAREST:]
    low, high = np.exp(rarities[[0, -1]].clip(max=100))
    return _MISSED_BY_CHANCE * float(high - low) / weighted.episodes


def _untried_share(weighted: Weighted, names: Sequence[str]) -> float:
    """The share of episodes in which the target would make a choice that appears nowhere in the log."""
    steps = weighted.steps
    untried = np.flatnonzero(np.bincount(steps.picks.ravel(), minlength=len(names)) == 0)
    shares = weighted.reach @ steps.probabilities[:, untried] / weighted.episodes
    if shares.sum() > _MOST_UNTRIED:
        chosen = [names[untried[index]] for index in np.argsort(-shares) if shares[index] > 0]
        raise CannotTell(
            f"in {min(shares.sum(), 1):.0%} of the episodes it would take an action that was never tried:"
            f" {listed(chosen, 5)}"
        )
    return float(shares.sum())


def _blind_share(weighted: Weighted) -> float:
    """The share of episodes in which the target would differ at a step where the logged policy was all but certain.

    Steps count as such if, taken together, they are too certain to be expected to show any other action.
    """
    steps = weighted.steps
    target_differs = weighted.reach * -np.expm1(steps.target_log_probs)
    differing = np.flatnonzero(target_differs > 1e-9)
    logged_differs = -np.expm1(steps.logged_log_probs[differing])
    order = np.argsort(logged_differs)
    blind = order[(logged_differs[order].cumsum() < _MISSED_BY_CHANCE) & (logged_differs[order] < 0.1)]
    return float(target_differs[differing[blind]].sum()) / weighted.episodes


def _too_few_samples(weighted: Weighted) -> str:
    keys = int(weighted.samples.max()) + 1
    longest = int(weighted.steps.numbers.max()) + 1
    cause = "the logged policy seldom did what it would do"
    if keys < 2 * FEWEST_SAMPLES:
        cause = f"they have only {keys:,} keys" if keys < weighted.episodes else "they are few"
    elif longest > 1:
        cause += f" for a whole episode, of up to {longest:,} steps"
    return (
        f"{weighted.episodes:,} episodes give only {int(weighted.effective_samples)} effective samples, as {cause};"
        f" {FEWEST_SAMPLES} are needed. Log more, or try it as a canary"
    )
