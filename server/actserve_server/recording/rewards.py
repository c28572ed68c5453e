"""Records rewards."""

import time
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.records import reward_schema, table_of
from actserve_policy.description import PolicyInfo
from actserve_policy.rewards import Reward
from actserve_policy.store.blobs import Blobs
from actserve_server.core.statuses import Refusal, Status
from actserve_server.metrics.counters import Counters
from actserve_server.recording.share import is_kept
from actserve_server.recording.writer import Writer
from actserve_server.settings import Settings

_REWARD_BYTES, _LEAF_BYTES = 400, 200  # what Python needs besides the id and the numbers


class _Report(NamedTuple):
    microseconds: int
    info: PolicyInfo
    rewards: list[Reward]


class RewardRecorder:
    def __init__(self, blobs: Blobs, settings: Settings, counters: Counters) -> None:
        self.writer = Writer("rewards", _table, blobs, settings, counters)
        self._percent = settings.decisions_percent

    def record(self, info: PolicyInfo, rewards: list[Reward], durable: bool) -> Future[None] | None:
        """On the event loop. For `durable` ones, gives what to wait for. A full queue refuses, so none is lost."""
        if self._percent < 100:
            rewards = [reward for reward in rewards if is_kept(reward.episode_id, self._percent)]
        if not rewards:
            return None
        size = sum([_REWARD_BYTES + len(reward.episode_id) + len(reward.reward_id or "") for reward in rewards])
        size += sum([_LEAF_BYTES + leaf.nbytes for reward in rewards for leaf in reward.observation or ()])
        stored: Future[None] | None = Future() if durable else None
        if not self.writer.add(info, _Report(time.time_ns() // 1000, info, rewards), len(rewards), size, stored):
            raise Refusal(Status.RESOURCE_EXHAUSTED, "the decision log cannot keep up, and its queue is full")
        return stored


def _table(info: PolicyInfo, reports: list[_Report]) -> pa.Table:
    rewards = [reward for report in reports for reward in report.rewards]
    fields = dict(zip(Reward._fields, zip(*rewards, strict=True), strict=True))
    return table_of(
        reward_schema(info.observation_space, info.action_space),
        len(rewards),
        time=np.repeat([report.microseconds for report in reports], [len(report.rewards) for report in reports]),
        policy=info.name,
        episode_id=fields["episode_id"],
        step=np.array(fields["step"], np.uint64).view(np.int64),
        reward=fields["value"],
        terminated=fields["terminated"],
        truncated=fields["truncated"],
        reward_id=fields["reward_id"],
        observation=_last_observations(reports),
    )


def _last_observations(reports: list[_Report]) -> pa.Array | None:
    """Each is converted by the version that checked it, as two may take a Dict's entries in different orders."""
    columns, index, count = [], list[int | None](), 0
    for report in reports:
        if given := [reward.observation for reward in report.rewards if reward.observation]:
            leaves = [np.concatenate(leaf) for leaf in zip(*given, strict=True)]
            columns.append(to_column(report.info.observation_space, leaves))
        for reward in report.rewards:
            index.append(count if reward.observation else None)
            count += bool(reward.observation)
    return pa.concat_arrays(columns).take(index) if columns else None
