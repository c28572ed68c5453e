"""Finds where a model's errors changed their mean, by the test of ADWIN (Bifet and Gavaldà, 2007)."""

import numpy as np

from actserve_policy.spaces import Array

_SHORTEST = 32
_GROWTH = 1.25
_LOG_CONFIDENCE = 8.0
"""-log of the probability that one comparison is a false alarm."""


def steps_since_change(errors: Array, choices: Array, actions: int, earlier: float, least_shift: float) -> int | None:
    """How many of the newest errors differ from those before them, over all actions or for one. None if none do.

    The errors are oldest first. Before them came `earlier` more, which the model fits, so that their mean is 0.
    A shift of the mean by less than `least_shift` is no change.
    """
    count = len(errors)
    splits = np.unique((_SHORTEST * _GROWTH ** np.arange(100)).clip(max=count).astype(int))
    stretch = np.repeat(np.arange(len(splits)), np.diff(splits, prepend=0))[::-1]

    def newest_sums(values: Array | None) -> Array:
        """[splits, 1 + actions]: over the steps after each split, of all actions and of each."""
        sums = np.bincount(stretch * actions + choices, values, len(splits) * actions).reshape(-1, actions).cumsum(0)
        return np.hstack([sums.sum(1, keepdims=True), sums])

    new_counts = newest_sums(None)
    new_sums = newest_sums(errors)
    old_counts = new_counts[-1] * (1 + earlier / count) - new_counts
    old_sums = new_sums[-1] - new_sums
    with np.errstate(divide="ignore", invalid="ignore"):
        shift = np.abs(new_sums / new_counts - old_sums / old_counts)
        variance = newest_sums(np.square(errors))[-1] / new_counts[-1]
        # Bernstein's bound. Its second term keeps a few rare, large rewards from passing for a change.
        rarity = _LOG_CONFIDENCE * (1 / new_counts + 1 / old_counts)
        bound = np.sqrt(2 * variance * rarity) + 2 / 3 * np.abs(errors).max() * rarity
        excess = np.nan_to_num(shift / np.maximum(bound, least_shift)).max(1)
    return int(splits[excess.argmax()]) if excess.max() > 1 else None
