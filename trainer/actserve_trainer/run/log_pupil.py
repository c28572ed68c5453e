"""Behaviour cloning on a log."""

import math

import numpy as np
import torch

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
    _best_fit = -math.inf

    def take_log(self, steps: Steps, passes: float | None) -> None:
        order = np.random.default_rng(self._settings.seed).permutation(len(steps.ends))
        count = np.searchsorted(steps.lengths[order].cumsum(), min(_HELD_OUT_SHARE * len(steps), _MOST_HELD_OUT))
        if count:
            self._held_out = steps.episodes(order[:count])
        super().take_log(steps.episodes(np.sort(order[count:])), passes)

    def parameters(self) -> Arrays:
        return self._best or super().parameters()

    def _update(self, data: Trajectory, progress: float) -> None:
        super()._update(data, progress)
        if self._held_out:
            fit = self._fit_to(self._held_out)
            self._reports[-1].scalars["loss/held_out"] = -fit
            if fit >= self._best_fit:
                self._best_fit = fit
                self._best = super().parameters()

    @torch.no_grad()
    def _fit_to(self, steps: Steps) -> float:
        """The mean log-probability, winsorised below. A few confident errors would otherwise reject a sharp rule's
        clone.
        """
        data = trajectory_of(steps, self._settings.rollout_steps, self.policy)
        batch, _ = self.policy.prepare(data)
        log_probs = self.policy.predict(batch).log_probs[batch.valid]
        return log_probs.clamp(min=log_probs.quantile(_WORST_SHARE)).mean().item()
