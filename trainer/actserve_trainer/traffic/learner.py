"""What learning from a log needs from an algorithm."""

from collections.abc import Generator
from typing import Protocol

from actserve_policy.bundle import Bundle
from actserve_trainer.run.learner import Arrays, Exporter
from actserve_trainer.traffic.steps import Steps


class TrafficLearner(Exporter, Protocol):
    def start_from(self, bundle: Bundle) -> None:
        """Before any learning, takes the policy of a bundle with the same spaces. Raises `InvalidInput`."""

    def fit(self, steps: Steps) -> Generator[float, None, None]:
        """Learns all that it can from a fixed log, and gives the share that is done every second or so."""

    def recall(self, steps: Steps) -> None:
        """Takes episodes from before a restart, which `steps_remembered` asks for."""

    def learn(self, steps: Steps, total_steps: int, progress: float | None) -> bool:
        """Takes new episodes, in a time that depends on them alone. False if the policy is as it was.

        `total_steps` counts these too. `progress` is the share of the run's budget that is spent, if it has one.
        """

    def parameters(self) -> Arrays:
        """A copy of the policy, to publish."""

    def diagnostics(self) -> dict[str, float]: ...

    @property
    def steps_remembered(self) -> int: ...
