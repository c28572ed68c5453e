"""Observations as features for linear models. The number of features is bounded, whatever the space."""

import numpy as np

from actserve_policy.spaces import Array, Box, Leaf, Space, element_count, leaves

_MOST_LINEAR = 96
_NONLINEAR = 32
MOST_FEATURES = _MOST_LINEAR + _NONLINEAR
_SAMPLE_ROWS = 2000
_TAIL = 0.002


def feature_blocks(space: Space, observations: list[Array]) -> list[Array]:
    """[N, features] arrays: the observation itself, and random ReLU units on it, unless it is a single category."""
    rng = np.random.default_rng(0)
    parts = [_coded(leaf, values) for (_, leaf), values in zip(leaves(space), observations, strict=True)]
    width = sum(count for _, count in parts)
    if width <= _MOST_LINEAR:
        projection = np.eye(width, dtype=np.float32)
    else:
        projection = rng.standard_normal((width, _MOST_LINEAR), np.float32) / np.float32(np.sqrt(_MOST_LINEAR))
    linear = np.zeros((len(observations[0]), projection.shape[1]), np.float32)
    for values, count in parts:
        own = projection[:count]
        projection = projection[count:]
        if values.dtype.kind == "f":
            linear += values @ own
        else:
            for indices in values.T:
                linear += own[indices]
    linear -= linear.mean(axis=0)
    if element_count(space) == 1 and not isinstance(leaves(space)[0][1], Box):
        return [linear]
    units = linear @ rng.standard_normal((linear.shape[1], _NONLINEAR), np.float32)
    units /= units.std(axis=0) + np.float32(1e-12)
    units += rng.uniform(-1.5, 1.5, _NONLINEAR).astype(np.float32)
    np.maximum(units, 0, out=units)
    return [linear, units - units.mean(axis=0)]


def _coded(leaf: Leaf, values: Array) -> tuple[Array, int]:
    """A Box's standardised values, or the indices of the ones in a one-hot code. Also the number of features."""
    values = values.reshape(len(values), -1)
    if not isinstance(leaf, Box):
        indices = np.empty(values.shape, np.int32)
        count = 0
        for element, column in enumerate(values.T):
            seen, codes = np.unique(column, return_inverse=True)
            indices[:, element] = count + codes
            count += len(seen)
        return indices, count
    # Winsorise, or one outlier would squeeze all the other values together.
    sample = values[:: len(values) // _SAMPLE_ROWS + 1].astype(np.float64)
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], axis=0, method="nearest")
    sample = sample.clip(low, high)
    mean = sample.mean(axis=0)
    deviation = np.where(high > low, sample.std(axis=0), 1)
    standard = np.empty(values.shape, np.float32)
    for start in range(0, len(values), _SAMPLE_ROWS):
        rows = slice(start, start + _SAMPLE_ROWS)
        standard[rows] = (values[rows].clip(low, high) - mean) / deviation
    return standard, values.shape[1]
