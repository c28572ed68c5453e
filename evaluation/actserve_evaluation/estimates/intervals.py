"""Confidence intervals for importance-weighted means.

The sample variance misses rare events that the sample happens to lack, such as a click or a rare action with a large
weight. Each end of an interval is widened for those.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from actserve_evaluation.estimates.support import CannotTell, Unseen
from actserve_evaluation.estimates.value_model import Predictions
from actserve_evaluation.estimates.weighting import Weighted
from actserve_policy.spaces import Array

_SIDES = np.array([-1, 1])
_PLAUSIBLE_DEVIATIONS = 3


class Mean(NamedTuple):
    value: float
    low: float
    high: float


class Means(NamedTuple):
    target: Mean
    logged: Mean
    difference: Mean


def means_of(weighted: Weighted, predictions: Predictions, unseen: Unseen, tail: float = 0.025) -> Means:
    """Each end of an interval is wrong with a probability of at most `tail`."""
    returns = weighted.returns
    if returns.min() == returns.max():
        raise CannotTell(f"every episode has the return {returns[0]:g}, so nothing shows what another would be")
    values = weighted.doubly_robust(predictions)
    t = _quantile(weighted.effective_samples, tail)
    jumps = _jumps(predictions.errors) * _typical(weighted.step_weights) / weighted.weights.sum()
    # Episodes that the log does not cover may have any mean return within a few deviations of the logged one.
    plausible = np.clip(returns.mean() + _SIDES * _PLAUSIBLE_DEVIATIONS * returns.std(), returns.min(), returns.max())
    distances = np.maximum(_SIDES * (plausible - values.mean()), 0)

    def weighted_mean(of: Array) -> Mean:
        widths = _widths(weighted.standard_error(of), t, jumps)
        return _mean(of, np.hypot(widths, unseen.possible * distances) + unseen.known * distances)

    target = weighted_mean(values)
    if not weighted.steps.numbers.any():  # with several steps, the target may well do better than any logged episode
        target = _within(target, returns)
    logged = _logged_mean(weighted, tail)
    return Means(target, logged, weighted_mean(values - returns)._replace(value=target.value - logged.value))


def _logged_mean(weighted: Weighted, tail: float) -> Mean:
    returns = weighted.returns
    sizes = np.bincount(weighted.samples)
    t = _quantile(len(returns) ** 2 / float(sizes @ sizes), tail)
    jumps = _jumps(returns - returns.mean()) / len(returns)
    return _within(_mean(returns, _widths(weighted.standard_error(returns), t, jumps)), returns)


def _widths(error: float, t: float, jumps: Array) -> Array:
    """A score interval, like Wilson's (1927): it uses the variance that would hold if the truth lay at its end.

    A truth that is δ away means δ / s more events that each move the mean by a jump of s, which adds δ s to the
    variance V. Then δ² = t² (V + δ s).
    """
    halves = t**2 * jumps / 2
    widths: Array = halves + np.hypot(t * error, halves)
    return widths


def _mean(values: Array, widths: Array) -> Mean:
    return Mean(float(values.mean()), *(values.mean() + _SIDES * widths).tolist())


def _within(mean: Mean, returns: Array) -> Mean:
    return Mean(*np.clip(mean, returns.min(), returns.max()).tolist())


def _quantile(samples: float, tail: float) -> float:
    return -float(stdtrit(max(samples - 1, 1), tail))


def _jumps(deviations: Array) -> Array:
    """The typical size of a negative deviation, and of a positive one."""
    return np.array([_typical(np.maximum(side * deviations, 0)) for side in _SIDES])


def _typical(sizes: Array) -> float:
    """The mean size, weighted by each one's share of the variance."""
    largest = float(sizes.max())
    squares = (sizes / (largest or 1)) ** 2
    return float(squares @ sizes / squares.sum()) if largest else 0.0
