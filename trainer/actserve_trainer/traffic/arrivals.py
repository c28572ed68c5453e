"""The episodes that arrive while a run follows a log."""

import contextlib
import logging
import time
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT
from actserve_policy.decisions.following import Cursor, EpisodeFollower
from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.reading import DecisionLog, from_microseconds
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import Unreachable
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array
from actserve_trainer.envs.task import Spaces
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.settings import TrafficSettings
from actserve_trainer.traffic.steps import COLUMNS, Steps

_LATER_PIECE = "later_piece"
_RECALLED = timedelta(hours=1)

logger = logging.getLogger(__name__)


class Arrived(NamedTuple):
    steps: Steps
    comparable: Array
    """For each episode, whether its return compares with others. The short end of one that was cut up does not."""


class Arrivals:
    def __init__(self, log: DecisionLog, spaces: Spaces, settings: TrafficSettings, cursor: Cursor) -> None:
        self._log, self._spaces, self._settings = log, spaces, settings
        # A piece ends with a reward, which a step may lack if rewards are sparse.
        self._piece = 2**62 if settings.sparse_rewards else settings.max_episode_steps or DEFAULT_STEP_LIMIT
        self.follower = EpisodeFollower(
            log,
            COLUMNS,
            cursor,
            patience=timedelta(seconds=settings.episode_timeout),
            sparse_rewards=settings.sparse_rewards,
            prepare=self._in_pieces,
        )
        self._greedy = self._too_old = 0
        self._least_pause = self.pause = 1 if log.blobs.remote else 0.1
        """Seconds to leave between polls. Looking costs more as an hour's folder fills, so it is done less often."""

    @property
    def left_out(self) -> LeftOut:
        counts = self.follower.counts
        return LeftOut(self._greedy, counts.left_out - counts.unfinished, counts.unfinished, self._too_old)

    def poll(self, live: int) -> Arrived | None:
        """The new episodes that are fit to learn from."""
        began = time.process_time()
        table = self.follower.poll()
        self.pause = max(self._least_pause, min(10 * (time.process_time() - began), 1))
        if not len(table):
            return None
        steps = Steps.of(table, self._spaces)
        # By its last version: a long episode that moved on with the releases is as fresh as it can be.
        recent, sampled = steps.versions[steps.ends] >= live - self._settings.max_lag, steps.sampled
        if not self._greedy and not sampled.all():
            logger.warning("episodes with a greedy action are left out: to train, callers must use SampleAction")
        self._greedy += int((~sampled).sum())
        self._too_old += int((sampled & ~recent).sum())
        comparable = ~table[_LATER_PIECE].to_numpy()[steps.starts] | (steps.lengths == self._piece)
        usable = sampled & recent
        return Arrived(steps.episodes(usable), comparable[usable]) if usable.any() else None

    def earlier(self, most_steps: int, began: int) -> Steps | None:
        """The newest episodes since the run began, from at most an hour before the cursor."""
        if not most_steps or not self._log.has_decisions():
            return None
        since = max(from_microseconds(began), from_microseconds(self.follower.cursor.read_until) - _RECALLED)
        rules = RewardRules().with_sparse_rewards(self._settings.sparse_rewards)
        table = newest_episodes(self._log, COLUMNS, most_steps, since=since, rules=rules).steps
        steps = Steps.of(table, self._spaces) if len(table) else None
        return steps.episodes(steps.sampled) if steps else None

    def why_none(self) -> str:
        """What to look at while no episode has come."""
        with contextlib.suppress(Unreachable):
            if not self._log.has_decisions():
                return f"no server has logged a call of it to {self._log.blobs.location} yet"
        sparse = "" if self._settings.sparse_rewards else " (or else pass `sparse_rewards=True`)"
        return f"an episode needs episode_id and step, a reward for every step{sparse}, and terminated or truncated"

    def _in_pieces(self, table: pa.Table, kind: Kind) -> pa.Table:
        """Cuts long episodes up, as if by a time limit. An untrained policy may never end one."""
        pieces, steps = np.divmod(table["step"].to_numpy(), self._piece)
        table = _replaced(table, "step", pa.array(steps))
        if pieces.any():
            renamed = pc.binary_join_element_wise(table["episode_id"], pa.array(pieces).cast(pa.string()), "\0")
            table = _replaced(table, "episode_id", pc.if_else(pieces > 0, renamed, table["episode_id"]))
        if kind == "rewards":
            return _replaced(table, "truncated", pc.or_(table["truncated"], steps == self._piece - 1))
        return table.append_column(_LATER_PIECE, pa.array(pieces > 0))


def _replaced(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), table.field(name), column)
