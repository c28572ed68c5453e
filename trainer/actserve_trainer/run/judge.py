"""Where a run's policies are evaluated and scored: in a simulator, or on episodes that a log holds back."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from actserve_policy.bundle.manifest import History, Probe
from actserve_policy.description import Description
from actserve_trainer.run.learner import Arrays

UNKNOWN = -math.inf
"""The return of a policy that could not be evaluated."""


class Judged(NamedTuple):
    description: Description
    """With the score, if there is one."""
    probes: list[Probe]
    warning: str | None = None


class Judge(Protocol):
    @property
    def steps(self) -> int:
        """The simulator's steps that it has taken."""

    def can_evaluate(self, trained: int) -> bool:
        """Whether an evaluation is affordable, `trained` steps after the one before. A run's last is made anyway."""

    def evaluation(self) -> Callable[[Arrays], float]:
        """Returns a function from parameters to their mean return."""

    def final(self) -> Callable[[Arrays], float]:
        """Like `evaluation`, on new seeds: to choose between the best evaluated policy and the last."""

    def scored(self, parameters: Arrays, history: History, in_a_hurry: Callable[[], bool]) -> Judged:
        """Scores the parameters on episodes that neither training nor any selection has seen."""

    def unscored(self, parameters: Arrays) -> Judged:
        """For a run that was stopped with no time to score."""
