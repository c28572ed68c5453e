"""What a follower says of itself while it runs."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from actserve_policy.actions import boxes, continuous_size
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.spaces import mask_size
from actserve_trainer.traffic.outcome import LeftOut

if TYPE_CHECKING:
    from actserve_trainer.traffic.steps import Steps


class FollowerStatus(NamedTuple):
    """Counts are since the run began. They fall if the reward rules change and part of the log is learnt again."""

    name: str
    steps: int
    episodes: int
    left_out: LeftOut
    saved: int | None
    """The newest version that it has published."""
    last_episode: float
    """When it last learnt from one, in seconds since 1970."""
    last_version: float
    mean_return: float | None
    """Of the latest episodes, whichever versions played them."""
    paused: str | None
    """Why the log does not fit its reward rules."""
    failing: str | None
    """Why the log or the store cannot be used just now."""


def exploration(live: Manifest, latest: "Steps | None") -> str | None:
    """How much SampleAction explores, in words. A network has no epsilon, so this goes by its latest draws."""
    if live.epsilon is not None:
        return f"it draws {live.epsilon:.0%} of its actions at random"
    if latest is None or not latest.sampled.any():
        return None
    log_probs = latest.log_probs[np.isfinite(latest.log_probs)]
    if not boxes(live.action_space):
        return f"the latest actions were drawn with a mean probability of {np.exp(log_probs).mean():.0%}"
    if mask_size(live.action_space):
        return f"the latest actions were drawn with a mean log-probability of {log_probs.mean():.2g}"
    # A Gaussian's entropy is log(deviation) + log(2 pi e) / 2 for each dimension.
    entropy = -log_probs.mean() / continuous_size(live.action_space)
    deviation = np.exp(entropy - math.log(2 * math.pi * math.e) / 2)
    return f"the latest actions were drawn with a deviation of about {deviation:.2g}"
