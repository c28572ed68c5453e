"""The judge of a run on a fixed log: an estimate from the episodes that were held back."""

from collections.abc import Callable

from actserve_evaluation.estimates import CannotTell, Estimate
from actserve_policy.bundle.manifest import History, TrainedRows
from actserve_policy.description import Score
from actserve_policy.local import LocalPolicy
from actserve_trainer.run.bundling import bundle_of
from actserve_trainer.run.judge import UNKNOWN, Judged
from actserve_trainer.run.learner import Arrays
from actserve_trainer.traffic.fixed import LoggedSteps
from actserve_trainer.traffic.learner_setup import LearnerSetup


class HeldBack:
    """It makes no evaluations during training: choosing a policy by the held-back episodes would bias its score."""

    steps = 0

    def __init__(
        self,
        setup: LearnerSetup,
        logged: LoggedSteps,
        trained_on: tuple[TrainedRows, ...],
        estimator: Callable[[LocalPolicy], Estimate],
    ) -> None:
        self._setup = setup
        self._logged = logged
        self._trained_on = trained_on
        self._estimator = estimator
        self.estimate: Estimate | None = None
        self.refusal = logged.why_none_held_back

    def can_evaluate(self, trained: int) -> bool:
        return False

    def evaluation(self) -> Callable[[Arrays], float]:
        return lambda _: UNKNOWN

    def final(self) -> Callable[[Arrays], float]:
        return self.evaluation()

    def scored(self, parameters: Arrays, history: History, in_a_hurry: Callable[[], bool]) -> Judged:
        judged = self.unscored(parameters)
        if self.refusal or in_a_hurry():
            return judged
        draft = bundle_of(
            self._setup.learner,
            parameters,
            judged.description,
            judged.probes,
            settings=self._setup.recorded(0),
            history=history,
            ending=None,
            trained_on=self._trained_on,
        )
        try:
            self.estimate = self._estimator(draft.open(self._logged.rows.log, 1))
        except CannotTell as refusal:
            self.refusal = str(refusal)
            return judged
        found = self.estimate
        score = Score(
            mean_return=found.mean_return, episodes=found.episodes, interval=(found.mean_low, found.mean_high)
        )
        return judged._replace(description=judged.description.model_copy(update={"score": score}))

    def unscored(self, parameters: Arrays) -> Judged:
        learner = self._setup.learner
        return self._setup.spec.describe(learner, parameters, learner.epsilon, self._logged.masks.needed)
