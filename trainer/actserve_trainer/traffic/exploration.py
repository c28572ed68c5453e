"""Whether a log has tried enough other actions to tell better ones from worse."""

import math

import numpy as np

from actserve_policy.actions import boxes
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space, mask_size

LEAST_STEPS = 100
LEAST_SHARE = 0.002
_NARROW = 0.01  # of the distance between a Box's bounds


def explores(log_probs: Array, space: Space) -> Array:
    """Whether each action was exploratory: drawn with a probability of at most a half, or from a wide enough
    density."""
    most = math.log(0.5) + 1e-6 if mask_size(space) else 0
    for box in boxes(space):
        low, high = box.bounds()
        widths = np.where((high > low) & (np.maximum(-low, high) < 2**31 - 1), high - low, 2)
        most -= np.log(_NARROW * widths).sum()
    return log_probs <= most


def check_exploration(name: str, log_probs: Array, space: Space, episodes: int, greedy: int) -> None:
    """`log_probs` come from the `episodes` whose actions were all drawn. `greedy` counts the other episodes."""
    found = int(explores(log_probs, space).sum())
    needed = max(LEAST_STEPS, math.ceil(LEAST_SHARE * len(log_probs)))
    if found >= needed:
        return
    problem = f"the log of {name} explores too little to learn from"
    more = "a policy with more noise" if boxes(space) else "a larger epsilon if the policy is a table"
    if not episodes:
        raise InvalidInput(
            f"{problem}: in each of its {greedy:,} episodes, an action was the greedy one and not drawn. Have callers"
            " use SampleAction (`sample`, not `predict`) for every step of some episodes, on a policy that can draw"
        )
    raise InvalidInput(
        f"{problem}: {found:,} of its {len(log_probs):,} drawn actions were not the policy's usual one, but"
        f" {needed:,} are needed. Log more episodes with SampleAction, and with {more}"
    )
