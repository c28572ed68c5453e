"""Trains policies and publishes them as bundles."""

from typing import TYPE_CHECKING, Any

from actserve_trainer.run.learner import Diverged
from actserve_trainer.run.loop import Progress
from actserve_trainer.traffic.outcome import Overruled, TrafficResult
from actserve_trainer.training import Interrupted, Published, train

if TYPE_CHECKING:
    from actserve_trainer.traffic.training import train_on_traffic

__all__ = [
    "Diverged",
    "Interrupted",
    "Overruled",
    "Progress",
    "Published",
    "TrafficResult",
    "train",
    "train_on_traffic",
]


def __getattr__(name: str) -> Any:
    """Other runs need not wait for pyarrow's import."""
    if name != "train_on_traffic":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from actserve_trainer.traffic.training import train_on_traffic

    return train_on_traffic
