"""What an algorithm needs of its experience. That decides which of a log's episodes it is given."""

from typing import NamedTuple


class Needs(NamedTuple):
    rewards: bool = True
    """If not, a fixed log's rewards are not read, and each episode ends at its last decision."""
    probabilities: bool = True
    """Of the actions, under whoever drew them. If not, greedy calls count too, and their `log_probs` are NaN."""
    fresh: bool = True
    """Whether steps must come from a policy close to its own, so that a follower leaves out those of old versions."""
