"""The model inside the doubly robust estimator: fitted Q evaluation (Le, Voloshin and Yue, 2019) with ridge regression.

A poor model only widens the interval. That holds because no episode is predicted by a model that has seen it, which
is cross-fitting (Chernozhukov et al., 2018).
"""

from typing import NamedTuple

import numpy as np

from actserve_evaluation.estimates.steps import JudgedSteps, rows_by_number
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array

_FOLDS = 4
_MOST_FITTED_ROWS = 100_000
_PENALTIES = 10.0 ** np.arange(8, -2, -0.5)
_CAUTION = 1.5
"""Inflates the degrees of freedom in generalised cross-validation, which at 1 often fits noise."""


class Predictions(NamedTuple):
    """Predictions of the target's return from each step on."""

    values: Array
    """V(s)"""
    errors: Array
    """r + V(s') - Q(s, a), for the logged action."""


def cross_fitted(steps: JudgedSteps, blocks: list[Array]) -> Predictions:
    """`blocks` are the features of each step's observation."""
    count = len(steps.numbers)
    # Hash twice: one round already decided which episodes training held back, and folds must not follow that.
    folds = splitmix64(splitmix64(steps.units)) % np.uint64(_FOLDS)
    continues = np.append(steps.numbers[1:] > 0, False)
    by_step = rows_by_number(steps.numbers)
    found = Predictions(np.zeros(count), np.zeros(count))
    for fold in range(_FOLDS):
        values = np.zeros(count + 1)
        for rows in reversed(by_step):
            targets = steps.rewards[rows] + continues[rows] * values[rows + 1]
            own = folds[rows] == fold
            fitted = np.flatnonzero(~own)
            fitted = fitted[:: len(fitted) // _MOST_FITTED_ROWS + 1]
            model = _Model(steps, blocks, rows[fitted], targets[fitted])
            needed = own | (steps.numbers[rows] > 0)  # the other folds' values are the targets of the step before
            values[rows[needed]], action_values = model.predict(rows[needed])
            found.values[rows[own]] = values[rows[own]]
            found.errors[rows[own]] = targets[own] - action_values[own[needed]]
    return found


class _Model:
    """Q(s, a) = a term that all actions share, plus one for each discrete choice in a. Each is fitted to the residuals.

    The target's probability of the choice is an input too, since a trained policy often predicts the return well.
    """

    def __init__(self, steps: JudgedSteps, blocks: list[Array], rows: Array, targets: Array) -> None:
        self._steps = steps
        self._blocks = blocks
        self._mean = float(targets.mean()) if len(rows) else 0.0
        width = steps.probabilities.shape[1]
        self._shared = [np.zeros(block.shape[1]) for block in blocks]
        self._weights = [np.zeros((block.shape[1], width), np.float32) for block in blocks]
        self._slopes = np.zeros(width, np.float32)
        self._offsets = np.zeros(width, np.float32)

        self._scale = float(np.abs(targets - self._mean).max(initial=0)) or 1.0  # for float32
        residuals = (targets - self._mean) / self._scale
        picks = steps.picks[rows]
        probabilities_taken = steps.probabilities[rows[:, None], picks]
        for stage, block in enumerate(blocks):
            inputs = np.column_stack([block[rows], probabilities_taken.sum(axis=1), np.ones(len(rows))])
            (weights,) = _fit_ridges(inputs, residuals, [np.arange(len(rows))])
            self._shared[stage] = weights[:-2]
            self._slopes += weights[-2]
            self._mean += weights[-1] * self._scale
            for picked, probability in zip(picks.T, probabilities_taken.T, strict=True) if len(rows) else ():
                inputs[:, -2] = probability
                tried = np.unique(picked)
                weights = _fit_ridges(inputs, residuals, [own for own in rows_by_number(picked) if len(own)])
                self._weights[stage][:, tried] = weights[:, :-2].T
                self._slopes[tried] += weights[:, -2]
                self._offsets[tried] += weights[:, -1]

    def predict(self, rows: Array) -> tuple[Array, Array]:
        """V(s), and Q(s, a) of the logged action."""
        probabilities = self._steps.probabilities[rows]
        shared = np.zeros(len(rows))
        by_choice = probabilities * self._slopes + self._offsets
        for block, shared_weights, weights in zip(self._blocks, self._shared, self._weights, strict=True):
            features = block[rows]
            shared += features @ shared_weights.astype(np.float32)
            by_choice += features @ weights
        expected = np.einsum("nk,nk->n", probabilities, by_choice)
        taken = np.take_along_axis(by_choice, self._steps.picks[rows], axis=1).sum(axis=1)
        return self._mean + self._scale * (shared + expected), self._mean + self._scale * (shared + taken)


def _fit_ridges(inputs: Array, residuals: Array, groups: list[Array]) -> Array:
    """[groups, inputs] weights for each group of rows, whose predictions are then taken off `residuals`.

    Generalised cross-validation (Golub, Heath and Wahba, 1979) chooses one penalty for all groups, since a group with
    two clicks could not choose its own.
    """
    squared_errors = np.zeros(len(_PENALTIES))
    freedom = np.zeros(len(_PENALTIES))
    candidates = []
    for rows in groups:
        own = inputs[rows]
        spectrum, basis = np.linalg.eigh(own.T @ own)
        moments = basis.T @ (own.T @ residuals[rows])
        inverses = 1 / (spectrum.clip(0) + _PENALTIES[:, None])
        squared_errors += residuals[rows] @ residuals[rows] - (inverses * (2 - spectrum * inverses)) @ moments**2
        freedom += inverses @ spectrum
        candidates.append((inverses * moments) @ basis.T)
    spare = len(residuals) - _CAUTION * freedom
    best = np.where(spare > 0, squared_errors / np.maximum(spare, 1e-9) ** 2, np.inf).argmin()
    weights = np.array([by_penalty[best] for by_penalty in candidates])
    for rows, own_weights in zip(groups, weights, strict=True):
        residuals[rows] -= inputs[rows] @ own_weights
    return weights
