"""A learner with its settings, from nothing or from a version."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Curve, Ending, History, Range, TrainedRows
from actserve_policy.errors import InvalidInput
from actserve_trainer.catalogue import algorithm_named, settings_on_log
from actserve_trainer.run.bundling import bundle_of
from actserve_trainer.run.learner import TrafficLearner
from actserve_trainer.run.starting import Start
from actserve_trainer.settings.resolving import validated
from actserve_trainer.settings.run import FOLLOW
from actserve_trainer.traffic.policy_spec import PolicySpec
from actserve_trainer.traffic.settings import LogSettings

_ENDS = {"steps", "max_seconds", "target_return", "keep"}
_EXPLORATION = {"epsilon_start", "epsilon_decay", "epsilon_decay_steps"}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearnerSetup:
    spec: PolicySpec
    settings: LogSettings
    learner: TrafficLearner
    follows: bool
    earlier_steps: int
    """The steps that the policy learnt from before this run. They weight its normaliser's statistics."""
    curve: Curve
    """This run's training curve from before a restart."""
    trained_on: tuple[TrainedRows, ...]
    """The logged rows that the starting version was trained on."""
    most_epsilon: float = 1
    """A cap on the epsilon of every version but the untrained one."""

    @classmethod
    def new(
        cls, spec: PolicySpec, chosen: dict[str, Any], start: Start | None, follows: bool = False
    ) -> "LearnerSetup":
        inherited = {}
        steps = 0
        if start:
            with start.blamed():
                inherited = settings_on_log(spec.algorithm).continuing(start.bundle.manifest)
            steps = start.bundle.manifest.settings.get("steps_used", 0)
            logger.info("going on from %s", start)
        settings, learner = _learner(spec, inherited | chosen, start, follows)
        return cls(
            spec=spec,
            settings=settings,
            learner=learner,
            follows=follows,
            earlier_steps=steps,
            curve=Curve(),
            trained_on=start.bundle.manifest.trained_on if start else (),
        )

    @classmethod
    def resumed(cls, spec: PolicySpec, chosen: dict[str, Any], live: Start, steps: int) -> "LearnerSetup":
        """Keeps the saved settings unless they are given again, except the budget and target.

        `steps` are this run's.
        """
        manifest = live.bundle.manifest
        history = live.bundle.history()
        if manifest.algorithm != spec.algorithm:
            raise InvalidInput(
                f"{live.name} is being learnt by {manifest.algorithm}: resume that, or choose a new name"
            )
        kind = settings_on_log(spec.algorithm)
        recorded = kind.AS_FIRST_RELEASED | manifest.settings
        kept = (recorded.keys() & kind.model_fields.keys()) - _ENDS - {"encoder"}  # a bundle never chooses code to run
        fields = {name: recorded[name] for name in kept} | chosen
        settings, learner = _learner(spec, fields, live, follows=True, resumed=True)
        return cls(
            spec=spec,
            settings=settings,
            learner=learner,
            follows=True,
            earlier_steps=manifest.settings["steps_used"] - steps,
            curve=history.training if history else Curve(),
            trained_on=manifest.trained_on,
        )

    def for_trials(self, chosen: dict[str, Any]) -> "LearnerSetup":
        """A table on trial explores only as it will once it is live, or the gate would judge its epsilon."""
        if chosen.keys() & _EXPLORATION:
            return self
        return replace(self, most_epsilon=getattr(self.settings, "sample_epsilon", 1))

    def recorded(self, steps: int) -> dict[str, Any]:
        """The settings that a version keeps, after so many steps of this run."""
        settings = self.settings.model_dump(mode="json", exclude=self.settings.SIMULATOR_ONLY)
        return settings | {"steps_used": self.earlier_steps + steps, FOLLOW: self.follows}

    def bundle(
        self,
        steps: int,
        curve: Curve,
        ending: Ending | None = None,
        *,
        recorded: Mapping[str, Any] | None = None,
        ranges: Mapping[str, Range] | None = None,
        needs_mask: bool | None = None,
        trained_on: Sequence[TrainedRows] = (),
    ) -> Bundle:
        """A follower's policy as it is now, after so many steps. `recorded` is kept with its settings."""
        epsilon = self.learner.epsilon
        if epsilon is not None and steps:
            epsilon = min(epsilon, self.most_epsilon)
        parameters = self.learner.parameters()
        described = self.spec.describe(self.learner, parameters, epsilon, needs_mask)
        return bundle_of(
            self.learner,
            parameters,
            described.description,
            described.probes,
            settings=self.recorded(steps) | dict(recorded or {}),
            history=History(training=curve),
            ending=ending,
            ranges=ranges,
            trained_on=trained_on,
        )


def _learner(
    spec: PolicySpec, fields: dict[str, Any], start: Start | None, follows: bool, resumed: bool = False
) -> tuple[LogSettings, TrafficLearner]:
    settings = validated(settings_on_log(spec.algorithm), fields)
    if resumed:  # repeating the command must not reset the learnt deviation
        settings.model_fields_set.discard("initial_std")
    make = algorithm_named(spec.algorithm).log_learner
    assert make is not None
    learner = make(spec, settings, follows)
    if start:
        with start.blamed():
            learner.start_from(start.bundle)
    return settings, learner
