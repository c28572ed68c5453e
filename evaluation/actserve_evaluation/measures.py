"""Numbers that an environment reports in `info`, such as a fill rate, as one number for each episode."""

import math
from typing import NamedTuple

from actserve_evaluation.episodes import Outcome

_STATISTICS = "mean", "sum", "last"


class Measure(NamedTuple):
    key: str
    statistic: str

    @classmethod
    def parse(cls, text: str) -> "Measure":
        key, _, statistic = text.rpartition(":")
        return cls(key, statistic) if key and statistic in _STATISTICS else cls(text, "mean")

    def of(self, outcome: Outcome) -> float:
        """The statistic over the steps that gave a finite number, or NaN if none did."""
        totals = outcome.numbers.get(self.key)
        if totals is None:
            return math.nan
        return {"mean": totals.total / totals.count, "sum": totals.total, "last": totals.last}[self.statistic]
