"""A trial's scored episodes over time, by when they began. Times are in seconds since 1970."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actserve_evaluation.statistics import Interval
from actserve_evaluation.traffic.sequential import difference, episode_shares
from actserve_evaluation.traffic.trial import CanaryTrial, Period
from actserve_policy.spaces import Array

_MOST_BINS = 40
_EPISODES_A_BIN = 40
_LOOKS = 12
_QUANTILES = 2000


class PeriodCurve(NamedTuple):
    period: Period
    edges: Array
    means: Array
    """[bins, 2] mean returns, the baseline's first. NaN where a side has no episode."""


def mean_returns(trial: CanaryTrial) -> Iterator[PeriodCurve]:
    for index, period in enumerate(trial.periods):
        own = trial.scored & (trial.cells >> 1 == index)
        if not own.any():
            continue
        starts = trial.starts[own]
        sides = trial.cells[own] & 1
        returns = trial.returns[own]
        fewer = min(count for count in np.bincount(sides) if count)
        bins = max(1, min(fewer // _EPISODES_A_BIN, _MOST_BINS // len(trial.periods)))
        edges = np.linspace(starts.min(), starts.max(), bins + 1)
        cells = 2 * np.searchsorted(edges[1:-1], starts) + sides
        counts, sums = (np.bincount(cells, weights, 2 * bins).reshape(-1, 2) for weights in (None, returns))
        yield PeriodCurve(period, edges, sums / np.where(counts, counts, np.nan))


def differences_so_far(trial: CanaryTrial) -> Iterator[tuple[float, float, Interval]]:
    """At several times, the difference and its interval from the episodes that had begun by then."""
    if trial.scored.any():
        for time in np.unique(np.quantile(trial.starts[trial.scored], np.linspace(0, 1, _LOOKS + 1)[1:])):
            own = trial.scored & (trial.starts <= time)
            if found := difference(trial.returns[own], trial.cells[own], trial.keys[own]):
                yield time, found.estimate, found.confidence_sequence()


def return_quantiles(trial: CanaryTrial, side: int) -> Array:
    """Periods are weighted as in the verdict. Pooling them would let a drift favour the side whose share rose."""
    counts = np.bincount(trial.cells[trial.scored], minlength=2 * len(trial.periods)).reshape(-1, 2)
    own = np.flatnonzero(trial.scored & (trial.cells & 1 == side))
    own = own[np.argsort(trial.returns[own])]
    reached = episode_shares(counts).ravel()[trial.cells[own]].cumsum()
    quantiles: Array = trial.returns[own[np.searchsorted(reached, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)]]
    return quantiles
