"""Reading a log as it is now, for the episodes that are fit to learn from."""

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

from actserve_policy.decisions.fit import misfit
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.scanning import WITHOUT_REWARDS
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import byte_count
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

logger = logging.getLogger(__name__)


class LoggedSteps(NamedTuple):
    steps: Steps
    left_out: LeftOut
    masks: MaskUse


def read_steps(
    log: DecisionLog,
    store: Store,
    spaces: Spaces,
    needs: Needs,
    settings: LogSettings,
    since: datetime | None,
    returns: Mapping[str, float] | None,
) -> LoggedSteps:
    """The newest episodes, so that memory does not grow with the log. Refuses a log that would teach nothing, or the
    wrong thing."""
    rules = store.reward_rules(log.name).with_sparse_rewards(settings.sparse_rewards and returns is None)
    if not needs.rewards:
        if returns is not None:
            raise InvalidInput("`returns=` has no use, since this algorithm needs no rewards")
        rules = RewardRules(missing=0)
        returns = WITHOUT_REWARDS
    most = settings.steps or min(_STEPS, _OBSERVATION_BYTES // byte_count(spaces.observation_space) + 1)
    table, tally, pending = newest_episodes(log, COLUMNS, most, rules=rules, since=since, returns=returns)
    if needs.rewards and (problem := misfit(log.name, tally, rules, str(store.root), listed=returns is not None)):
        raise InvalidInput(f"nothing can be learnt from the log of {log.name}: {problem}")
    if not len(table):
        raise InvalidInput(f"the log of {log.name} has no whole episode{_why_none(log.name, pending, rules)}")

    steps = Steps.of(table, spaces)
    screen = Screen(spaces.observation_space)
    greedy = ~steps.sampled & needs.probabilities
    wild = ~greedy & screen.wild(steps)
    if wild.any():
        logger.warning("episodes with a wild value are left out: %s", screen.example)
    left_out = LeftOut(
        greedy=int(greedy.sum()),
        gaps=tally.gaps + tally.unrewarded,
        unfinished=tally.unfinished,
        wild=int(wild.sum()),
        reused=tally.reused,
    )
    usable = ~greedy & ~wild
    if wild.any() and not usable.any():
        raise InvalidInput(f"each episode in the log of {log.name} has a wild value: {screen.example}")
    steps = steps.episodes(usable)
    if needs.probabilities:
        check_exploration(log.name, steps.log_probs, spaces.action_space, len(steps.ends), left_out.greedy)
    return LoggedSteps(steps, left_out, MaskUse().plus(table))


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
