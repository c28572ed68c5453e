"""Trains many settings over several seeds, on local cores or a Ray cluster, and publishes the winner."""

from actserve_trainer.sweeps.sweeping import Ranked, Swept, sweep

__all__ = ["Ranked", "Swept", "sweep"]
