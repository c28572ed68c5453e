"""Finds the rows that a file shares with earlier imports, as when each export covers the last 30 days.

Equal rows are not enough to tell: two servers' files may have some by chance. So this looks for a stretch of times at
each of which the file has exactly the rows that one earlier file had.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.history.fingerprints import fingerprints, logged_values
from actserve_policy.decisions.imports import Layout
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, microseconds
from actserve_policy.decisions.rows import hashed, indices_in
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array

FEWEST_SHARED_ROWS = 100
"""Two files could share fewer rows than this by chance."""
_COLUMNS = "time", "digest", "episode_id", "episode_key", "observation", "action", "log_prob"


class RowHashes(NamedTuple):
    times: Array
    identities: Array
    """A hash of each row's time, key, observation and action."""
    decisions: Array
    """The 32-bit fingerprint of its observation, action and probability."""
    rewards: Array
    """That of its reward."""

    def contents(self) -> Array:
        """A hash of all of these."""
        outcomes = self.decisions.astype(np.uint64) << np.uint64(32) | self.rewards
        contents: Array = splitmix64(self.identities + outcomes)
        return contents


class Overlap(NamedTuple):
    """A boolean for each of the file's rows."""

    shared: Array
    changed: Array
    """Whether it is shared, but a row of its time now has another reward or probability."""


def find_overlap(rows: RowHashes, log: DecisionLog, layout: Layout, digests: Sequence[str]) -> Overlap:
    """`digests` are those of the earlier files."""
    logged, files = _logged_rows(log, layout, digests, rows.times)
    logged_groups = np.unique(splitmix64(files + logged.times.view(np.uint64)), return_inverse=True)[1]
    groups = np.unique(rows.times, return_inverse=True)[1]

    matches = np.isin(_sums(groups, rows.identities), _sums(logged_groups, logged.identities))
    stretches = np.cumsum(~matches)
    stretch_rows = np.bincount(stretches, np.bincount(groups) * matches)
    shared = matches & (stretch_rows[stretches] >= FEWEST_SHARED_ROWS)
    unchanged = np.isin(_sums(groups, rows.contents()), _sums(logged_groups, logged.contents()))
    return Overlap(shared=shared[groups], changed=(shared & ~unchanged)[groups])


def _sums(groups: Array, hashes: Array) -> Array:
    """A hash of each group's rows that does not depend on their order."""
    sums = np.zeros(groups.max(initial=-1) + 1, np.uint64)
    np.add.at(sums, groups, hashes)
    return sums


def _logged_rows(log: DecisionLog, layout: Layout, digests: Sequence[str], times: Array) -> tuple[RowHashes, Array]:
    """The rows of those files that are from the span of `times`, and a hash of each one's file."""
    since = from_microseconds(times.min())
    batches = [np.zeros((5, 0), np.uint64)]
    for table in log.batches("decisions", _COLUMNS, since):
        is_earlier = pc.is_in(table["digest"], pa.array(digests)).to_numpy()
        table = table.filter(is_earlier & (microseconds(table) <= times.max()))
        if len(table):
            values = logged_values(table, layout)
            own_times = microseconds(table).view(np.uint64)
            identities = splitmix64(fingerprints(values) + own_times + hashed(table["episode_key"]))
            decisions = fingerprints([*values, table["log_prob"].to_numpy()])
            batches.append(
                np.stack([own_times, identities, decisions, hashed(table["episode_id"]), hashed(table["digest"])])
            )
    own_times, identities, decisions, episodes, files = np.hstack(batches)
    rewards = _logged_rewards(log, episodes, since) if len(episodes) else episodes
    rows = RowHashes(
        times=own_times.view(np.int64),
        identities=identities,
        decisions=decisions.astype(np.uint32),
        rewards=rewards.astype(np.uint32),
    )
    return rows, files


def _logged_rewards(log: DecisionLog, episodes: Array, since: datetime) -> Array:
    """The fingerprint of each of these episodes' rewards."""
    order = np.argsort(episodes)
    ascending = episodes[order]
    rewards = np.zeros(len(episodes), np.uint64)
    for table in filter(len, log.batches("rewards", ["time", "episode_id", "reward"], since)):
        found = indices_in(ascending, hashed(table["episode_id"]))
        rewards[order[found[found >= 0]]] = fingerprints([table["reward"].to_numpy()])[found >= 0]
    return rewards
