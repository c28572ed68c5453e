"""A canary's trial, split by a field of the observation."""

import contextlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from actserve_evaluation.segments import Field, Segment
from actserve_evaluation.statistics import Interval
from actserve_evaluation.traffic.doubts import FEWEST_KEYS
from actserve_evaluation.traffic.sequential import difference
from actserve_evaluation.traffic.trial import CanaryTrial
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.episodes import episode_ids
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.rows import indices_in
from actserve_policy.errors import BrokenBundle, NotFound
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array
from actserve_policy.store import Store


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    """The 95% intervals hold jointly over all groups.

    The figures are None until each side has two keys in the group.
    """

    value: str
    candidate_episodes: int
    baseline_episodes: int
    candidate_mean: float | None = None
    baseline_mean: float | None = None
    difference: float | None = None
    interval: Interval | None = None
    verdict: str = "unclear"
    """"better", "worse" or "unclear"."""


class FirstValues:
    """Keeps a field's value at the first step of each episode, as a log is scanned."""

    def __init__(self, by: str, log: DecisionLog, rules: RewardRules, store: Store | None, version: int) -> None:
        """The field may go by a name that this version gives it."""
        self._space = log.spaces[0]
        self._rules = rules
        described = None
        with contextlib.suppress(BrokenBundle, NotFound):
            described = store.manifest(log.name, version) if store else None
        if described and described.observation_space == self._space:
            self._space = described.observation_space  # its names are in the order of its entries
            self.field = Field(by, self._space, described.observation_names, described.categories)
        else:
            self.field = Field(by, self._space, (), {})
        self._ids = [np.zeros(0, np.uint64)]
        self._values = [np.zeros(0)]

    def note(self, table: pa.Table, rows: Array) -> None:
        first = np.flatnonzero(((rows["step"] == 0) & (rows["label"] != 0)) | self._rules.one_step)
        if len(first):
            self._ids.append(episode_ids(rows[first], self._rules))
            self._values.append(self.field.values(from_column(self._space, table["observation"].take(first))))

    def of(self, ids: Array) -> Array:
        """NaN for an episode whose first step is missing."""
        known = np.concatenate(self._ids)
        order = np.argsort(known)
        values: Array = np.append(np.concatenate(self._values)[order], np.nan)[indices_in(known[order], ids)]
        return values


def group_results(trial: CanaryTrial) -> list[GroupResult]:
    if trial.by is None or trial.field_values is None or not trial.scored.any():
        return []
    segments = trial.by.segments(trial.field_values[trial.scored])
    return [_result(trial, segment, len(segments)) for segment in segments]


def _result(trial: CanaryTrial, segment: Segment, groups: int) -> GroupResult:
    rows = np.flatnonzero(trial.scored)[segment.episodes]
    cells = trial.cells[rows]
    baseline_episodes, candidate_episodes = np.bincount(cells & 1, minlength=2).tolist()
    counts = {"candidate_episodes": candidate_episodes, "baseline_episodes": baseline_episodes}
    found = difference(trial.returns[rows], cells, trial.keys[rows])
    if found is None:
        return GroupResult(value=segment.name, **counts)
    interval = found.confidence_sequence(groups)
    verdict = "better" if interval.low > 0 else "worse" if interval.high < 0 else "unclear"
    return GroupResult(
        value=segment.name,
        **counts,
        candidate_mean=found.candidate,
        baseline_mean=found.baseline,
        difference=found.estimate,
        interval=interval,
        verdict=verdict if min(found.keys) >= FEWEST_KEYS else "unclear",
    )
