"""The doubly robust estimator (Dudík, Langford and Li, 2011), weighted step by step (Jiang and Li, 2016), with the
weights of each step scaled to a mean of 1 (Thomas and Brunskill, 2016)."""

from functools import cached_property

import numpy as np

from actserve_evaluation.estimates.steps import JudgedSteps, rows_by_number
from actserve_evaluation.estimates.value_model import Predictions
from actserve_policy.spaces import Array

_LARGEST_LOG_WEIGHT = 100


class Weighted:
    """Episodes with their importance weights."""

    def __init__(self, steps: JudgedSteps) -> None:
        self.steps = steps
        self.starts = np.flatnonzero(steps.numbers == 0)
        self.episodes = len(self.starts)
        self.returns = np.add.reduceat(steps.rewards, self.starts)
        log_weights = steps.target_log_probs - steps.logged_log_probs
        for rows in rows_by_number(steps.numbers)[1:]:
            log_weights[rows] += log_weights[rows - 1]
        self.step_weights: Array = np.exp(np.minimum(log_weights, _LARGEST_LOG_WEIGHT))
        """ρ: how much likelier the target is than the logged policy to take an episode's actions up to this one."""
        self._ends = np.append(self.starts[1:], len(log_weights)) - 1
        self.weights: Array = self.step_weights[self._ends]
        """ρ at each episode's last step."""
        self.samples: Array = np.unique(steps.units[self.starts], return_inverse=True)[1]
        """For each episode, the index of its key. Episodes of one key are one sample."""

    @cached_property
    def reach(self) -> Array:
        """The weight of each step's observation: ρ of the step before."""
        return np.where(self.steps.numbers == 0, 1, np.roll(self.step_weights, 1))

    @cached_property
    def effective_samples(self) -> float:
        """Kish's (Σ w)² / Σ w², in which the episodes of one key are one sample."""
        weights = np.bincount(self.samples, self.weights)
        return float(weights.sum() ** 2 / (weights @ weights)) if (weights @ weights) > 0 else 0.0

    def standard_error(self, values: Array) -> float:
        """The standard error, clustered by key, of the mean of one value per episode."""
        deviations = np.bincount(self.samples, values - values.mean())
        return float(np.sqrt(deviations @ deviations * len(deviations) / max(len(deviations) - 1, 1))) / len(values)

    def doubly_robust(self, predictions: Predictions) -> Array:
        """For each episode V(s₀) + Σ ρₜ (rₜ + V(sₜ₊₁) - Q(sₜ, aₜ)), whose mean is the estimate."""
        numbers = self.steps.numbers
        running = np.bincount(numbers, self.step_weights)
        ended = np.bincount(numbers[self._ends] + 1, self.weights).cumsum()[:-1]  # they keep their last weight
        scaled = self.step_weights * (self.episodes / (running + ended))[numbers]
        values: Array = predictions.values[self.starts] + np.add.reduceat(scaled * predictions.errors, self.starts)
        return values
