"""Behaviour cloning on a log."""

import math

import numpy as np
import torch

from actserve_policy.spaces import Array
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.run.learner import Arrays
from actserve_trainer.run.log_learner import LogLearner
from actserve_trainer.sources.logged_steps import trajectory_of
from actserve_trainer.traffic.steps import Steps

_HELD_OUT_SHARE = 0.1
_MOST_HELD_OUT = 4096
_WORST_SHARE = 0.05


class LogPupil(LogLearner):
    """Early stopping against overfitting: it holds a few episodes out, and keeps the weights that predict them best."""

    _held_out: Steps | None = None
    _best: Arrays | None = None
    _best_fits: Array
    _latest_fits: Array

    def take_log(self, steps: Steps, passes: float | None) -> None:
        order = np.random.default_rng(self._settings.seed).permutation(len(steps.ends))
        count = np.searchsorted(steps.lengths[order].cumsum(), min(_HELD_OUT_SHARE * len(steps), _MOST_HELD_OUT))
        if count:
            self._held_out = steps.episodes(order[:count])
        super().take_log(steps.episodes(np.sort(order[count:])), passes)

    def parameters(self) -> Arrays:
        """The latest, unless earlier ones predict clearly better. A single odd episode can favour any."""
        if self._best and _is_clearly_positive(self._best_fits - self._latest_fits):
            return self._best
        return super().parameters()

    def _update(self, data: Trajectory, progress: float) -> None:
        super()._update(data, progress)
        if self._held_out:
            self._latest_fits = self._fits_to(self._held_out)
            self._reports[-1].scalars["loss/held_out"] = -self._latest_fits.mean()
            if not self._best or self._latest_fits.mean() >= self._best_fits.mean():
                self._best_fits = self._latest_fits
                self._best = super().parameters()

    @torch.no_grad()
    def _fits_to(self, steps: Steps) -> Array:
        """Each episode's mean log-probability, winsorised below. A few confident errors would otherwise reject a sharp
        rule's clone.
        """
        data = trajectory_of(steps, self._settings.rollout_steps, self.policy)
        batch, _ = self.policy.prepare(data)
        by_slot = self.policy.log_probs(batch).view_as(data.rewards).T
        log_probs = by_slot.flatten()[: len(steps)].numpy()
        winsorized = log_probs.clip(min=np.quantile(log_probs, _WORST_SHARE))
        fits: Array = np.add.reduceat(winsorized, steps.starts) / steps.lengths
        return fits


def _is_clearly_positive(gains: Array) -> bool:
    """Whether their mean is two standard errors above 0."""
    error = gains.std(ddof=1) / math.sqrt(len(gains)) if len(gains) > 1 else 0
    return bool(gains.mean() > 2 * error)
