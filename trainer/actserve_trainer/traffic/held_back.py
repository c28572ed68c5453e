"""The judge of a run on a fixed log."""

from collections.abc import Callable

from actserve_policy.bundle.manifest import History
from actserve_trainer.run.judge import UNKNOWN, Judged
from actserve_trainer.run.learner import Arrays
from actserve_trainer.traffic.learner_setup import LearnerSetup


class HeldBack:
    steps = 0
    can_evaluate = False

    def __init__(self, setup: LearnerSetup, needs_mask: bool | None) -> None:
        self._spec = setup.spec
        self._learner = setup.learner
        self._needs_mask = needs_mask

    def evaluation(self) -> Callable[[Arrays], float]:
        return lambda _: UNKNOWN

    def final(self) -> Callable[[Arrays], float]:
        return self.evaluation()

    def scored(self, parameters: Arrays, history: History, in_a_hurry: Callable[[], bool]) -> Judged:
        return self.unscored(parameters)

    def unscored(self, parameters: Arrays) -> Judged:
        return self._spec.describe(self._learner, parameters, self._learner.epsilon, self._needs_mask)
