"""Uses spare cores for an environment that would otherwise run in this process alone."""

import logging
from dataclasses import replace

from actserve_evaluation.environments import recordings
from actserve_evaluation.environments.checking import CheckedEnv
from actserve_evaluation.environments.pool import Pool, PoolLayout
from actserve_policy.cores import usable_cores
from actserve_policy.errors import ActserveError
from actserve_policy.spaces import byte_count

_MESSAGE_SECONDS = 0.0004
"""Each process must have this much to do in a step of all slots, or the messages cost more than they save."""
_SECONDS_PER_SLOT = 50e-6
_SECONDS_PER_BYTE = 4e-9
"""A single step must take longer than these, for the same reason."""
_LEAST_JOB_SECONDS = 10
"""Starting and checking a helper takes a second or two."""

logger = logging.getLogger(__name__)


def helpers_that_pay(env: CheckedEnv, slots: int, steps: float) -> int:
    """How many helper processes would speed up a job of `steps` steps, taken `slots` at a time."""
    seconds = env.speed.cpu_seconds
    sending = _SECONDS_PER_SLOT + _SECONDS_PER_BYTE * byte_count(env.facts.observation_space)
    if seconds < sending or seconds * steps < _LEAST_JOB_SECONDS:
        return 0
    processes = min(int(usable_cores()), slots, int(slots * seconds / _MESSAGE_SECONDS))
    return max(0, processes - 1)


def with_helpers(env: CheckedEnv, helpers: int) -> CheckedEnv:
    """Shares the slots with so many worker processes, but only if an episode there is the very same as here."""
    layout = env.layout
    helpers = min(helpers, layout.limit - 1)
    if not helpers or layout.workers or not env.in_process.clean:
        return env
    space = env.facts.observation_space
    with Pool(env.recipe, PoolLayout()) as here:
        episodes = recordings.record(here, space, env.facts.action_space, lambda _: None)
    try:
        with Pool(env.recipe, PoolLayout(workers=1, timeout=layout.timeout)) as worker:
            same, _ = recordings.repeats(worker, space, episodes[:2])
    except ActserveError as error:
        logger.info("%s stays on one core: %s", env.maker.id, error)
        return env
    if not same:
        logger.info("%s stays on one core, as its episodes differ in another process", env.maker.id)
        return env
    logger.info("%s is stepped in %d processes", env.maker.id, helpers + 1)
    return replace(env, layout=replace(layout, helpers=helpers))
