"""A run's evaluations, and which of the evaluated policies it publishes."""

from collections.abc import Callable

import numpy as np

from actserve_policy.bundle.manifest import Curve
from actserve_trainer.run.judge import UNKNOWN
from actserve_trainer.run.learner import Arrays, Candidate
from actserve_trainer.settings.run import RunSettings


class Evaluations:
    def __init__(self, settings: RunSettings) -> None:
        self._settings = settings
        self.steps: list[int] = []
        self.returns: list[float] = []
        self._best: Candidate | None = None

    def add(self, steps: int, candidate: Candidate) -> None:
        self.steps.append(steps)
        self.returns.append(candidate.mean_return)
        if self._best is None or candidate.mean_return >= self._best.mean_return:  # a tie goes to more training
            self._best = candidate

    @property
    def best_return(self) -> float | None:
        return self._best.mean_return if self._best and self._best.mean_return != UNKNOWN else None

    @property
    def preferred(self) -> Candidate | None:
        """The best evaluated policy, if `keep="best"`. It is published when there is no time to compare it with the
        last.
        """
        return self._best if self._settings.keep == "best" else None

    @property
    def reached_target(self) -> bool:
        target = self._settings.target_return
        return bool(self.returns) and target is not None and self.returns[-1] >= target

    def choose(self, last: Candidate, play: Callable[[Arrays], float]) -> Arrays:
        """The parameters to publish. `play` gives the mean return of some, on seeds that no evaluation has seen."""
        best = self.preferred
        if best is None or last.mean_return >= best.mean_return:
            return last.parameters
        if last.exact:
            return best.parameters
        # The best of many noisy evaluations is partly luck, so it must also beat the last policy on new seeds.
        return max(last.parameters, best.parameters, key=play)

    def curve(self) -> Curve:
        known = [index for index, mean_return in enumerate(self.returns) if mean_return != UNKNOWN]
        return Curve(steps=[self.steps[index] for index in known], returns=[self.returns[index] for index in known])

    def state(self) -> tuple[Arrays, Arrays]:
        """The evaluations, and the best parameters."""
        evaluations: Arrays = {"steps": np.array(self.steps, np.int64), "returns": np.array(self.returns)}
        return evaluations, self._best.parameters if self._best else {}

    def restore(self, parts: dict[str, Arrays]) -> None:
        """From a checkpoint, which holds those two as "run" and "best"."""
        self.steps = parts["run"]["steps"].tolist()
        self.returns = parts["run"]["returns"].tolist()
        self._best = Candidate(parts["best"], max(self.returns)) if self.returns else None
