"""Learning from a log as it is now."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from datetime import datetime

from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import byte_count
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.loop import Progress
from actserve_trainer.traffic.exploration import check_exploration
from actserve_trainer.traffic.learner import TrafficLearner
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.settings import TrafficSettings
from actserve_trainer.traffic.steps import COLUMNS, Steps

_STEPS, _OBSERVATION_BYTES = 1_000_000, 2**28


def read_steps(
    log: DecisionLog,
    spaces: Spaces,
    settings: TrafficSettings,
    since: datetime | None,
    returns: Mapping[str, float] | None,
) -> tuple[Steps, LeftOut]:
    """The newest episodes, so that memory does not grow with the log. Refuses a log that can teach nothing."""
    most = settings.steps or min(_STEPS, _OBSERVATION_BYTES // byte_count(spaces.observation_space) + 1)
    rules = RewardRules().with_sparse_rewards(settings.sparse_rewards and returns is None)
    table, tally, pending = newest_episodes(log, COLUMNS, most, since=since, returns=returns, rules=rules)
    left_out = LeftOut(gaps=tally.left_out - tally.unfinished, unfinished=tally.unfinished + pending)
    if not len(table):
        found = f"only {left_out}" if any(left_out) else "and no call outside an evaluation has an episode_id"
        sparse = " If steps that earn 0 send no reward, pass `sparse_rewards=True`" if left_out.gaps else ""
        raise InvalidInput(
            f"the log of {log.name} has no whole episode, {found}. Callers must send episode_id and step with each"
            f" call, a reward for each step, and terminated or truncated with the last.{sparse}".removesuffix(".")
        )
    steps = Steps.of(table, spaces)
    left_out, steps = left_out._replace(greedy=int((~steps.sampled).sum())), steps.episodes(steps.sampled)
    check_exploration(log.name, steps.log_probs, spaces.action_space, len(steps.ends), left_out.greedy)
    return steps, left_out


def fit(
    learner: TrafficLearner, steps: Steps, max_seconds: float | None, on_progress: Callable[[Progress], None] | None
) -> None:
    deadline, logged_return = time.monotonic() + (max_seconds or math.inf), float(steps.returns.mean())
    with contextlib.closing(learner.fit(steps)) as shares:
        for share in shares:
            if on_progress:
                on_progress(Progress(share, round(share * len(steps)), logged_return, None))
            if time.monotonic() > deadline:
                return
