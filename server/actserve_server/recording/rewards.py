"""Records rewards."""

import time
from concurrent.futures import Future
from itertools import chain, compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.records import reward_schema, table_of
from actserve_policy.description import PolicyInfo
from actserve_policy.rewards import RewardColumns
from actserve_policy.store.blobs import Blobs
from actserve_server.core.statuses import Refusal, Status
from actserve_server.metrics.counters import Counters
from actserve_server.recording.share import is_kept
from actserve_server.recording.writer import Writer
from actserve_server.settings import Settings

# What Python needs besides the ids and the numbers.
_REPORT_BYTES = 600
_REWARD_BYTES = 250
_LEAF_BYTES = 200


class _Report(NamedTuple):
    microseconds: int
    info: PolicyInfo
    rewards: RewardColumns


class RewardRecorder:
    def __init__(self, blobs: Blobs, settings: Settings, counters: Counters) -> None:
        self.writer = Writer("rewards", _table, blobs, settings, counters)
        self._percent = settings.decisions_percent

    def record(self, info: PolicyInfo, rewards: RewardColumns, durable: bool) -> Future[None] | None:
        """On the event loop. For `durable` ones, gives what to wait for. A full queue refuses, so none is lost."""
        if self._percent < 100:
            kept = [is_kept(episode_id, self._percent) for episode_id in rewards.episode_ids]
            rewards = RewardColumns._make(tuple(compress(column, kept)) for column in rewards)
        rows = len(rewards.steps)
        if not rows:
            return None
        size = _REPORT_BYTES + rows * _REWARD_BYTES + sum(map(len, rewards.episode_ids))
        size += sum(map(len, filter(None, rewards.reward_ids)))
        size += sum([_LEAF_BYTES + leaf.nbytes for leaves in filter(None, rewards.observations) for leaf in leaves])
        stored: Future[None] | None = Future() if durable else None
        if not self.writer.add(info, _Report(time.time_ns() // 1000, info, rewards), rows, size, stored):
            raise Refusal(Status.RESOURCE_EXHAUSTED, "the decision log cannot keep up, and its queue is full")
        return stored


def _table(info: PolicyInfo, reports: list[_Report]) -> pa.Table:
    parts = zip(*[report.rewards for report in reports], strict=True)
    rewards = RewardColumns._make(list(chain.from_iterable(part)) for part in parts)
    counts = [len(report.rewards.steps) for report in reports]
    return table_of(
        reward_schema(info.observation_space, info.action_space),
        len(rewards.steps),
        time=np.repeat([report.microseconds for report in reports], counts),
        policy=info.name,
        episode_id=rewards.episode_ids,
        step=np.array(rewards.steps, np.uint64).view(np.int64),
        reward=rewards.values,
        terminated=rewards.terminated,
        truncated=rewards.truncated,
        reward_id=rewards.reward_ids,
        observation=_last_observations(reports, rewards) if any(rewards.observations) else None,
    )


def _last_observations(reports: list[_Report], rewards: RewardColumns) -> pa.Array:
    """Each is converted by the version that checked it, as two may take a Dict's entries in different orders."""
    columns = []
    for report in reports:
        if given := list(filter(None, report.rewards.observations)):
            leaves = [np.concatenate(leaf) for leaf in zip(*given, strict=True)]
            columns.append(to_column(report.info.observation_space, leaves))
    present = np.array([bool(leaves) for leaves in rewards.observations])
    return pa.concat_arrays(columns).take(pa.array(present.cumsum() - 1, mask=~present))
