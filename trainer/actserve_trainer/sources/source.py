"""What an algorithm's experience comes from."""

from typing import Protocol

from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.networks.policy import PolicyNetwork


class Source(Protocol):
    def next(self, policy: PolicyNetwork) -> Trajectory | None:
        """The data for one update, or None if there is no more for now. `policy` acts, or lends its memory."""
