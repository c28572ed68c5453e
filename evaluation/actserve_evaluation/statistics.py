"""What a sample of returns says about their distribution."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from actserve_policy.spaces import Array

_RESAMPLES = 1000
_RESAMPLES_AT_ONCE = 20
_SMALL_SAMPLE = 30


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


def mean_interval(values: ArrayLike) -> Interval | None:
    """Student's interval for the mean, shifted by Johnson's (1978) correction for skew. None for a single value.

    Returns are often lopsided, with rare failures or rare wins, and there the plain interval covers too seldom.
    """
    from scipy.special import stdtrit

    sample = np.asarray(values, float)
    n = len(sample)
    if n < 2:
        return None
    if np.ptp(sample) == 0:
        return Interval(float(sample[0]), float(sample[0]))
    mean = sample.mean()
    deviation = sample.std(ddof=1)
    t = stdtrit(n - 1, 0.975)
    skew = np.mean(((sample - mean) / deviation) ** 3)
    shift = skew * (2 * t**2 + 1) / (6 * math.sqrt(n))
    error = deviation / math.sqrt(n)
    return Interval(float(mean + (shift - t) * error), float(mean + (shift + t) * error))


def difference_interval(first: Array, second: Array, paired: bool = True) -> Interval | None:
    """A conservative 95% interval for the mean of `first` minus the mean of `second`.

    It is Student's, or Welch's (1947) if the values are not paired, with two changes for returns with rare failures.
    Those few failures dominate the variance, so the degrees of freedom are reduced to match (Satterthwaite, 1946). And
    skew only widens the interval: one failure on one side looks like extreme skew, which would shift all of it past 0.
    """
    n = len(first)
    samples = [first - second] if paired else [first, -second]
    if n < 2:
        return None
    mean = float(sum(sample.mean() for sample in samples))
    scale = max(np.ptp(sample) for sample in samples)
    if scale == 0:
        return Interval(mean, mean)
    deviations = (np.array(samples) - np.mean(samples, axis=1, keepdims=True)) / scale
    second_moments, third, fourth = ((deviations**power).mean(axis=1) for power in (2, 3, 4))
    moment = second_moments.sum()
    welch = (n - 1) * moment**2 / (second_moments**2).sum()
    freedom = 1 / max(1 / welch, (fourth - second_moments**2).sum() / (2 * n * moment**2))
    variance = moment * n / (n - 1)
    return widened_interval(mean, scale * math.sqrt(variance / n), third.sum() / variance**1.5 / math.sqrt(n), freedom)


def widened_interval(estimate: float, error: float, skew: float, freedom: float, tail: float = 0.025) -> Interval:
    """Student's interval, which Johnson's correction for the estimate's skew stretches on one side."""
    from scipy.special import stdtrit

    t = -stdtrit(freedom, tail)
    shift = skew * (2 * t**2 + 1) / 6
    return Interval(float(estimate + (min(shift, 0) - t) * error), float(estimate + (max(shift, 0) + t) * error))


def unseen_rate(episodes: int) -> float:
    """The lowest failure rate that shows at least once in this many episodes, with 95% probability."""
    return float(1 - 0.05 ** (1 / episodes))


def interquartile_mean(values: ArrayLike) -> float:
    """The mean without the lowest and highest quarters, each rounded down (the IQM of Agarwal et al., 2021)."""
    return float(_middle_mean(*np.unique(np.asarray(values, float), return_counts=True)))


def interquartile_mean_interval(values: ArrayLike) -> Interval | None:
    """A percentile bootstrap with a fixed seed. None for a single value.

    The bootstrap is too narrow for a small sample, such as a sweep's seeds, so there it is widened to Student's
    interval for a trimmed mean (Tukey and McLaughlin, 1963).
    """
    distinct, counts = np.unique(np.asarray(values, float), return_counts=True)
    n = counts.sum()
    if n < 2:
        return None
    rng = np.random.default_rng(0)
    means = [
        _middle_mean(distinct, rng.multinomial(n, counts / n, _RESAMPLES_AT_ONCE))
        for _ in range(_RESAMPLES // _RESAMPLES_AT_ONCE)
    ]
    low, high = np.quantile(means, [0.025, 0.975]).tolist()
    if n < _SMALL_SAMPLE:
        student = _trimmed_mean_interval(distinct.repeat(counts))
        return Interval(min(low, student.low), max(high, student.high))
    return Interval(low, high)


def _trimmed_mean_interval(ascending: Array) -> Interval:
    cut = len(ascending) // 4
    kept = ascending[cut : len(ascending) - cut]
    winsorized = ascending.clip(kept[0], kept[-1])
    error = math.sqrt(np.square(winsorized - winsorized.mean()).sum() / (len(kept) * (len(kept) - 1)))
    return widened_interval(kept.mean(), error, skew=0, freedom=len(kept) - 1)


def _middle_mean(ascending: Array, counts: Array) -> Array:
    """The interquartile mean of each sample in which `ascending[i]` occurs `counts[..., i]` times."""
    ranks = counts.cumsum(axis=-1)
    n = ranks.max()
    cut = n // 4
    kept = np.diff(ranks.clip(cut, n - cut), prepend=cut)
    means: Array = kept @ ascending / (n - 2 * cut)
    return means
