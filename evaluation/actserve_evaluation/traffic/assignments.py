"""Which side and period of a canary's trial each logged decision belongs to."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_evaluation.traffic.trial import Period
from actserve_policy.decisions.chosen_by import ChosenBy
from actserve_policy.decisions.rows import hashed, hashes
from actserve_policy.spaces import Array

COLUMNS = (
    "episode_key",
    "digest",
    "evaluation",
    "chosen_by",
    "release",
    "live_version",
    "canary_version",
    "canary_percent",
)


class Assignment(NamedTuple):
    period: Period
    side: int
    digest: str


class Assignments:
    """Labels each decision that the canary's draw gave to one of two versions with its `Assignment`'s number,
    from 1."""

    def __init__(self, baseline: int, candidate: int) -> None:
        self._candidate = candidate
        self._baseline = baseline
        self.numbers: dict[Assignment, int] = {}
        self.last_digests: dict[int, str] = {}

    def __call__(self, table: pa.Table, rows: Array) -> None:
        live = table["live_version"].to_numpy()
        canary = table["canary_version"].to_numpy()
        version = rows["version"]
        candidate = self._candidate
        baseline = self._baseline
        drawn = ((live == candidate) & (canary == baseline)) | ((live == baseline) & (canary == candidate))
        drawn &= ((version == candidate) | (version == baseline)) & ~table["evaluation"].to_numpy()
        drawn = np.flatnonzero(drawn & (hashed(table["chosen_by"]) == hashes([ChosenBy.DRAW])))
        releases = table["release"].to_numpy()[drawn]
        sides = version[drawn] == candidate
        kinds = hashed(table["digest"])[drawn] + (2 * releases + sides).astype(np.uint64)
        labels = np.zeros(len(drawn), int)
        unlabelled = np.ones(len(drawn), bool)
        while unlabelled.any():
            first = unlabelled.argmax()
            row = drawn[first]
            alike = kinds == kinds[first]
            period = Period(int(releases[first]), table["canary_percent"][row].as_py())
            assignment = Assignment(period, int(sides[first]), table["digest"][row].as_py())
            labels[alike] = self.numbers.setdefault(assignment, len(self.numbers) + 1)
            unlabelled &= ~alike
            self.last_digests[assignment.side] = assignment.digest
        rows["label"][drawn] = labels
        keys = hashed(table["episode_key"])
        rows["key"] = np.where(keys == 0, rows["episode"], keys)

    def cells(self, digests: dict[int, str]) -> tuple[list[Period], Array]:
        """The periods in which the two sides had these digests, and each label's cell.

        Another model's label gets -1.
        """
        current = [assignment for assignment in self.numbers if assignment.digest == digests[assignment.side]]
        periods = sorted({assignment.period for assignment in current})
        cells = np.full(len(self.numbers) + 1, -1, np.min_scalar_type(-2 * len(periods) - 1))
        for assignment in current:
            cells[self.numbers[assignment]] = 2 * periods.index(assignment.period) + assignment.side
        return periods, cells
