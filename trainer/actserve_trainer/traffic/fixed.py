"""Reads a fixed log, and picks the episodes that are fit to learn from."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import numpy as np

from actserve_policy.bundle.manifest import TrainedRows
from actserve_policy.decisions import held_back
from actserve_policy.decisions.fit import misfit
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, microseconds
from actserve_policy.decisions.scanning import WITHOUT_REWARDS
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array, byte_count
from actserve_policy.store import Store
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.envs.task import Spaces
from actserve_trainer.traffic.exploration import check_exploration
from actserve_trainer.traffic.masks import MaskUse
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.screening import Screen
from actserve_trainer.traffic.settings import LogSettings
from actserve_trainer.traffic.steps import COLUMNS, Steps

_STEPS = 1_000_000
_OBSERVATION_BYTES = 2**28
_HELD_BACK = 0.2
_LEAST_EPISODES_TO_HOLD_BACK = 500
_LONGEST_EPISODES_TO_HOLD_BACK = 20

logger = logging.getLogger(__name__)


class LoggedSteps(NamedTuple):
    steps: Steps
    left_out: LeftOut
    masks: MaskUse
    rules: RewardRules
    rows: TrainedRows
    began: datetime
    """The time of the oldest decision that was read."""
    held_back: int
    """The number of episodes that are kept for the estimate."""
    why_none_held_back: str | None


def read_steps(
    log: DecisionLog,
    store: Store,
    spaces: Spaces,
    needs: Needs,
    settings: LogSettings,
    since: datetime | None,
    returns: Mapping[str, float] | None,
    hold_back: float | None = 0,
) -> LoggedSteps:
    """Reads the newest episodes, so that memory does not grow with the log.

    It refuses a log that would teach nothing, or the wrong thing. With `hold_back=None`, it holds episodes back only if
    they are likely to give an estimate.
    """
    rules = store.reward_rules(log.name).with_sparse_rewards(settings.sparse_rewards and returns is None)
    if not needs.rewards:
        if returns is not None:
            raise InvalidInput("`returns=` has no use, since this algorithm needs no rewards")
        rules = RewardRules(missing=0)
        returns = WITHOUT_REWARDS
    most = settings.steps or min(_STEPS, _OBSERVATION_BYTES // byte_count(spaces.observation_space) + 1)
    table, tally, pending = newest_episodes(
        log, [*COLUMNS, *held_back.COLUMNS], most, rules=rules, since=since, returns=returns
    )
    if needs.rewards and (problem := misfit(log.name, tally, rules, str(store.root), listed=returns is not None)):
        raise InvalidInput(f"nothing can be learnt from the log of {log.name}: {problem}")
    if not len(table):
        raise InvalidInput(f"the log of {log.name} has no whole episode{_why_none(log.name, pending, rules)}")

    steps = Steps.of(table, spaces)
    unrewarded = np.logical_or.reduceat(np.isnan(steps.rewards), steps.starts)
    if unrewarded.all():
        raise InvalidInput(f"the log of {log.name} has no rewards: import it with `reward=`, or clone it with bc")
    greedy = ~unrewarded & ~steps.sampled & needs.probabilities
    screen = Screen(spaces.observation_space)
    wild = ~unrewarded & ~greedy & screen.wild(steps)
    if wild.any():
        logger.warning("episodes with a wild value are left out: %s", screen.example)
    left_out = LeftOut(
        greedy=int(greedy.sum()),
        gaps=tally.gaps + tally.unrewarded + int(unrewarded.sum()),
        unfinished=tally.unfinished,
        wild=int(wild.sum()),
        reused=tally.reused,
    )
    usable = ~unrewarded & ~greedy & ~wild
    if wild.any() and not usable.any():
        raise InvalidInput(f"each episode in the log of {log.name} has a wild value: {screen.example}")
    if needs.probabilities:
        log_probs = steps.log_probs[usable.repeat(steps.lengths)]
        check_exploration(log.name, log_probs, spaces.action_space, int(usable.sum()), left_out.greedy)

    why_none = "no episode was held back" if hold_back == 0 else None
    if hold_back is None:
        why_none = _why_hold_none(steps, usable, needs)
    share = 0 if why_none else hold_back or _HELD_BACK
    held = usable & np.logical_or.reduceat(held_back.is_held_back(table, share), steps.starts)
    if share and held.sum() in (0, usable.sum()):
        why_none = "it has too few keys to hold some back"
        share = 0
        held[:] = False
    return LoggedSteps(
        steps=steps.episodes(usable & ~held),
        left_out=left_out,
        masks=MaskUse().plus(table),
        rules=rules,
        rows=held_back.trained_rows(log.name, table, share),
        began=from_microseconds(microseconds(table).min()),
        held_back=int(held.sum()),
        why_none_held_back=why_none,
    )


def _why_hold_none(steps: Steps, usable: Array, needs: Needs) -> str | None:
    """Why no estimate is likely, in which case all episodes are used for learning. None if one is."""
    drawn = usable & steps.sampled
    if not needs.rewards:
        return "the log's rewards were not read"
    if not drawn.any():
        return "the log has no probabilities"
    if drawn.sum() < _LEAST_EPISODES_TO_HOLD_BACK:
        return f"the log has under {_LEAST_EPISODES_TO_HOLD_BACK} episodes with probabilities"
    if steps.lengths[drawn].mean() > _LONGEST_EPISODES_TO_HOLD_BACK:
        return f"episodes of over {_LONGEST_EPISODES_TO_HOLD_BACK} steps are too long to weigh"
    return None


def _why_none(name: str, pending: int, rules: RewardRules) -> str:
    if not pending:
        return ", and no call outside an evaluation has an episode_id"
    if rules.window:
        return f" yet: {pending:,} wait for a reward that comes after their window has closed ({rules})"
    return (
        f", only {pending:,} that no reward ended or that lack a step. Callers must send episode_id and step with each"
        " call, a reward for each step, and terminated or truncated with the last, unless"
        f" `actserve rewards {name}` sets other rules"
    )
