"""Whether callers reward only an episode's last step, so that the others earned 0."""

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.fit import MOST_LEFT_OUT
from actserve_policy.reward_rules import RewardRules

_FEWEST_ENDINGS = 20


class Sparseness:
    """In such a log, almost every reward ends an episode. A lost one leaves its episode unfinished, and is not a 0.

    A crash cannot make another log look like that, as it would have to lose nearly every reward before a last step.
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
