"""Always-valid confidence sequences (Howard et al., 2021) for the difference between a canary's two sides.

Each episode lies in a cell, `2 * period + side`, where side 1 is the candidate. Sides are compared only within a
period, and the episodes of one key are one sample.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actserve_evaluation.statistics import Interval, widened_interval
from actserve_policy.spaces import Array

_LEVEL = 0.05
_MIXTURE_KEYS = 30
"""The normal mixture's prior, in keys. The boundary is then tightest at about 500 keys a side."""
_ROUNDING = 1e-11
"""Sums of equal returns differ by less than this share of the largest, which must not make one side better."""
_ROWS_AT_ONCE = 2**20


class Difference(NamedTuple):
    """The two sides' means, each weighted over the periods in which both have episodes, and their
    difference's error."""

    candidate: float
    baseline: float
    error: float
    skew: float
    freedom: float
    keys: tuple[int, int]
    """How many the baseline has, and how many the candidate."""

    @property
    def estimate(self) -> float:
        return self.candidate - self.baseline

    def confidence_sequence(self, groups: int = 1) -> Interval:
        """A 95% interval that holds at every look at once, and jointly over that many `groups`."""
        tail = math.erfc(boundary(math.prod(self.keys) / sum(self.keys), _LEVEL / groups) / math.sqrt(2)) / 2
        return widened_interval(self.estimate, self.error, self.skew, self.freedom, tail)


def boundary(samples: float, level: float = _LEVEL) -> float:
    """The normal mixture boundary (Robbins, 1970), in standard errors, after this many samples."""
    ratio = samples / _MIXTURE_KEYS
    return math.sqrt((1 + 1 / ratio) * math.log((1 + ratio) / level**2))


def episode_shares(counts: Array) -> Array:
    """From [periods, 2] counts, the share of one episode in its side's mean. All are 0 if no period has both sides."""
    weights = counts.prod(axis=1) / np.maximum(counts.sum(axis=1), 1)  # the precision of a period's difference
    shares: Array = weights[:, None] / (weights.sum() or 1) / np.maximum(counts, 1)
    return shares


def difference(values: Array, cells: Array, keys: Array) -> Difference | None:
    """None unless the periods that hold both sides have two keys of each."""
    size = (int(cells.max(initial=0)) | 1) + 1
    counts = np.bincount(cells, minlength=size).reshape(-1, 2)
    sums = np.bincount(cells, values, size).reshape(-1, 2)
    shares = episode_shares(counts)
    if not shares.any():
        return None
    # Deviations are from the mean of both sides, so that a cell with a single key has some.
    centres = np.repeat(sums.sum(axis=1) / np.maximum(counts.sum(axis=1), 1), 2)
    scale = max(float(values.max()), -float(values.min())) or 1.0

    powers = np.zeros(3)
    key_counts = np.zeros(2, int)
    squared_weights = np.zeros(2)
    for rows, samples in _by_key(keys):
        cell = cells[rows]
        share = shares.ravel()[cell]
        side = cell & 1
        own = np.bincount(2 * samples + side, share, 2 * (samples[-1] + 1)).reshape(-1, 2).T
        deviation = np.bincount(samples, share * (2.0 * side - 1) * (values[rows] - centres[cell]) / scale)
        # Jackknife residuals: a key pulls its side's mean towards itself.
        influence = deviation / np.maximum(1 - np.maximum(*own), 1e-3)
        squares = influence * influence
        powers += squares.sum(), squares @ influence, squares @ squares
        key_counts += np.count_nonzero(own, axis=1)
        squared_weights += (own * own).sum(axis=1)
    if key_counts.min() < 2:
        return None
    baseline, candidate = (shares * sums).sum(axis=0).tolist()
    if abs(candidate - baseline) <= _ROUNDING * scale:
        candidate = baseline
    second, third, fourth = powers.tolist() if powers[0] > _ROUNDING**2 else (0, 0, 0)
    # Reduce the degrees of freedom where a few keys make up most of the variance, or most of one side.
    freedom = max(1, min(1 / squared_weights.max() - 1, 2 * second**2 / fourth if fourth else math.inf))
    skew = third / second**1.5 if fourth else 0.0
    return Difference(
        candidate=candidate,
        baseline=baseline,
        error=scale * math.sqrt(second),
        skew=skew,
        freedom=freedom,
        keys=(int(key_counts[0]), int(key_counts[1])),
    )


def _by_key(keys: Array) -> Iterator[tuple[Array, Array]]:
    """Yields row indices sorted by key, and each row's key renumbered from 0. Keys come in parts, to bound memory."""
    parts = 1 << (len(keys) // _ROWS_AT_ONCE).bit_length()
    part_of = keys.astype(np.uint16) & (parts - 1)
    for part in range(parts):
        rows = np.flatnonzero(part_of == part)
        if len(rows):
            rows = rows[np.argsort(keys[rows])]
            ordered = keys[rows]
            yield rows, np.concatenate([[0], np.cumsum(ordered[1:] != ordered[:-1])])
