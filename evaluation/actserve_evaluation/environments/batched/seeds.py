"""The seed that a whole batch gets."""

import numpy as np

_SEEDS = 2**31 - 2**21  # simulators add each slot's number, and some keep the sum in 32 bits


def spread_seed(seed: int) -> int:
    """Slots count up from a batch's seed, so seeds that are close would give the same episodes."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0]) % _SEEDS
