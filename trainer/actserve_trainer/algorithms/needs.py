"""What an algorithm needs of its experience. That decides which of a log's episodes it is given."""

from typing import NamedTuple


class Needs(NamedTuple):
    rewards: bool = True
    """If not, a fixed log's rewards are not read, and each episode ends at its last decision."""
    probabilities: bool = True
    """Whether it needs the behaviour policy's probabilities. If not, greedy calls count too, with NaN `log_probs`."""
    fresh: bool = True
    """Whether steps must come from a policy close to its own, so that a follower leaves out those of old versions."""
