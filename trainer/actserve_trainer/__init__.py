"""Trains policies and publishes them as bundles."""

from actserve_trainer.learner import Diverged
from actserve_trainer.run import Progress
from actserve_trainer.training import Interrupted, Published, train

__all__ = ["Diverged", "Interrupted", "Progress", "Published", "train"]
