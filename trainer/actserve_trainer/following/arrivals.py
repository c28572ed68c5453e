"""The episodes that arrive while a run follows a log, less those that are not fit to learn from."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT
from actserve_policy.bundle.manifest import TrainedRows
from actserve_policy.decisions.fit import Tally
from actserve_policy.decisions.following import EpisodeFollower
from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, microseconds
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import Unreachable
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array
from actserve_trainer.following.state import FollowerState
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.screening import Screen
from actserve_trainer.traffic.steps import COLUMNS, Steps

_LATER_PIECE = "later_piece"
_FEWEST_TO_JUDGE_BIAS = 200

logger = logging.getLogger(__name__)


class Arrived(NamedTuple):
    steps: Steps
    comparable: Array
    """For each episode, whether its return is comparable with others. A long episode's short last piece is not."""


class Arrivals:
    def __init__(
        self, log: DecisionLog, setup: LearnerSetup, rules: RewardRules, start: FollowerState, folder: Path
    ) -> None:
        settings = setup.settings
        self._log = log
        self._spaces = setup.spec
        self._needs = setup.learner.needs
        self._start = start
        self._max_lag = settings.max_lag
        self.rules = rules
        # Long episodes are cut into pieces, but a piece must end with a reward, and these rules let a step lack one.
        whole = rules.one_step or rules.missing is not None
        self._piece = 2**62 if whole else settings.max_episode_steps or DEFAULT_STEP_LIMIT
        self.follower = EpisodeFollower(
            log,
            COLUMNS,
            start.cursor,
            rules=rules,
            patience=timedelta(seconds=settings.episode_timeout),
            folder=folder,
            prepare=self._prepare,
        )
        self.screen = Screen(setup.spec.observation_space, start.sizes)
        self.masks = start.masks
        self._left_out: Counter[str] = Counter()
        self._least_pause = 1 if log.blobs.remote else 0.1
        self.pause: float = self._least_pause
        """Seconds to leave between polls, so that a follower with little to do takes little of a core."""

    @property
    def left_out(self) -> LeftOut:
        """Since the run began."""
        return self._start.left_out.plus(LeftOut(**self._left_out + self.follower.left_out))

    @property
    def rows(self) -> TrainedRows:
        """The span of the log that it may have yielded."""
        began = from_microseconds(self._start.cursor.began)
        return TrainedRows(log=self._log.name, since=began, until=datetime.now(UTC))

    def poll(self, oldest_fresh: Callable[[Array, int], Array]) -> Arrived | None:
        """`oldest_fresh` gives the oldest version that is learnt from, for decisions at some times."""
        began = time.process_time()
        table = self.follower.poll()
        self.pause = max(self._least_pause, min(10 * (time.process_time() - began), 1))
        if not len(table):
            return None
        steps = Steps.of(table, self._spaces)
        # Judge age by the last step, since a long episode moves on to newer versions as they are released.
        old = steps.versions[steps.ends] < oldest_fresh(microseconds(table)[steps.ends], self._max_lag)
        unfit = {
            "greedy": self._lack_probabilities(steps),
            "too_old": old & self._needs.fresh,
            "wild": self.screen.wild(steps),
            "misfit": np.full(len(steps.ends), _is_biased(self.follower.tally)),
        }
        usable = np.ones(len(steps.ends), bool)
        for reason, held in unfit.items():
            self._count(reason, int((usable & held).sum()))
            usable &= ~held
        comparable = ~table[_LATER_PIECE].to_numpy()[steps.starts] | (steps.lengths == self._piece)
        return Arrived(steps.episodes(usable), comparable[usable]) if usable.any() else None

    def earlier(self, most_steps: int) -> Steps | None:
        """Up to about `most_steps` of the newest steps from before a restart, to refill a replay memory."""
        start = self._start
        if not (most_steps and start.steps and self._log.has_decisions()):
            return None
        before = [then for steps, then in start.milestones if steps <= start.steps - most_steps]
        since = from_microseconds(max(before, default=start.milestones[0][1]))
        table, tally, _ = newest_episodes(self._log, COLUMNS, most_steps, rules=self.rules, since=since, imported=False)
        if not len(table) or _is_biased(tally):
            return None
        steps = Steps.of(table, self._spaces)
        cursor = start.cursor
        window = cursor.rules.window
        learnt_until = cursor.horizon - window * 1e6 if window else cursor.decisions_until
        usable = ~self._lack_probabilities(steps) & (microseconds(table)[steps.ends] <= learnt_until)
        usable &= ~Screen(self._spaces.observation_space).wild(steps)
        return steps.episodes(usable) if usable.any() else None

    def why_none(self) -> str:
        """A hint for the user while no episode has arrived."""
        with contextlib.suppress(Unreachable):
            if not self._log.has_decisions():
                return f"no server has logged a call of it to {self._log.blobs.location} yet"
        if self.rules.window:
            return f"an episode needs an episode_id, and a later reward to close its window ({self.rules})"
        return (
            "an episode needs episode_id and step, a reward for every step, and terminated or truncated,"
            f" unless `actserve rewards {self._log.name}` sets other rules"
        )

    def _lack_probabilities(self, steps: Steps) -> Array:
        """For each episode, whether it has a greedy action that the learner cannot use."""
        return ~steps.sampled & self._needs.probabilities

    def _count(self, reason: str, episodes: int) -> None:
        if episodes and reason == "greedy" and not self._left_out[reason]:
            logger.warning("episodes with a greedy action are left out: to train, callers must use SampleAction")
        if episodes and reason == "wild" and not self._left_out[reason]:
            logger.warning("episodes with a wild value are left out: %s", self.screen.example)
        self._left_out[reason] += episodes

    def _prepare(self, table: pa.Table, kind: Kind) -> pa.Table:
        """Cuts long episodes up, as if by a time limit. An untrained policy may never end one."""
        pieces, steps = np.divmod(table["step"].to_numpy(), self._piece)
        table = _replaced(table, "step", pa.array(steps))
        if pieces.any():
            renamed = pc.binary_join_element_wise(table["episode_id"], pa.array(pieces).cast(pa.string()), "\0")
            table = _replaced(table, "episode_id", pc.if_else(pieces > 0, renamed, table["episode_id"]))
        if kind == "rewards":
            return _replaced(table, "truncated", pc.or_(table["truncated"], steps == self._piece - 1))
        self.masks = self.masks.plus(table)
        return table.append_column(_LATER_PIECE, pa.array(pieces > 0))


def _is_biased(tally: Tally) -> bool:
    """Whether most episodes lack a reward. The rest are then a biased sample, such as only the clicks."""
    return tally.settled >= _FEWEST_TO_JUDGE_BIAS and tally.unfinished + tally.unrewarded > tally.settled / 2


def _replaced(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), table.field(name), column)
