"""Whether callers reward only an episode's last step, so that the others earned 0."""

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.fit import MOST_LEFT_OUT
from actserve_policy.reward_rules import RewardRules

_FEWEST_ENDINGS = 20


class Sparseness:
    """Such callers leave hardly any reward but those that end an episode, and one that they lose leaves it unfinished.

    A crash cannot make other callers look like them, as it would have to take nearly every earlier reward in the log.
    """

    def __init__(self) -> None:
        self._late_endings = 0
        self._other_rewards = 0

    def note(self, rewards: pa.Table) -> None:
        endings = rewards["terminated"].to_numpy() | rewards["truncated"].to_numpy()
        self._other_rewards += int(np.count_nonzero(~endings))
        self._late_endings += int(np.count_nonzero(rewards["step"].to_numpy()[endings]))

    def applied(self, rules: RewardRules) -> RewardRules:
        """A window or one-step episodes would give a whole episode with no reward a 0, which only the user may do."""
        seen = self._late_endings >= _FEWEST_ENDINGS and self._other_rewards <= MOST_LEFT_OUT * self._late_endings
        return rules.with_sparse_rewards(seen and not rules.one_step and not rules.window)
