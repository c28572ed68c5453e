"""Starts a follower: from its own last version and place in the log, from another version, or from nothing."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from actserve_policy.decisions.following import Cursor
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import mask_size
from actserve_policy.store import Store
from actserve_trainer.catalogue import settings_on_log
from actserve_trainer.following.followed_policy import FollowedPolicy, Saved
from actserve_trainer.following.loop import FollowerLoop, Service, StartOver
from actserve_trainer.following.releasing import Releaser, Trials, Ungated
from actserve_trainer.following.state import FollowerState
from actserve_trainer.following.status import FollowerStatus
from actserve_trainer.run.folders import locked
from actserve_trainer.run.loop import Progress
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import stop_on_signal
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import TrafficResult
from actserve_trainer.traffic.policy_spec import PolicySpec

_MOST_DIVERGENCES = 3
_ONE_STEP_ENTROPY_BONUS = 0.03

logger = logging.getLogger(__name__)


def follow_log(
    algorithm: str,
    store: Store,
    log: DecisionLog,
    given: PolicySpec | None,
    chosen: dict[str, Any],
    *,
    canary: float | None,
    folder: Path,
    on_progress: Callable[[Progress], None] | None,
    on_status: Callable[[FollowerStatus], None] | None,
) -> TrafficResult:
    """`given` has the spaces that the user named, and `chosen` the settings."""
    followed = FollowedPolicy(store, log.name)
    releaser: Releaser = Ungated(followed) if canary is None else Trials(followed, canary)
    saved = followed.saved()

    def new_setup(saved: Saved | None) -> LearnerSetup:
        setup = _setup(algorithm, followed, saved, given, chosen)
        return setup if canary is None else setup.for_trials(chosen)

    setup = new_setup(saved)
    store.check_publishable(log.name, setup.spec.observation_space, setup.spec.action_space)
    log.spaces = setup.spec.observation_space, setup.spec.action_space  # its files may be an earlier policy's
    if releaser.current:
        _check_callers(setup, Start.load(store, log.name))
    if saved:
        logger.info("resuming from %s, after %s steps", saved.start, f"{saved.state.steps:,}")
        state = saved.state
    else:
        cursor = Cursor.at_end(log)
        state = FollowerState(cursor=cursor, last_episode=time.time(), milestones=[(0, cursor.open_since)])

    with locked(folder), stop_on_signal() as stop:
        service = Service(followed, releaser, log, folder, stop, on_progress, on_status)
        diverged_after: list[int] = []
        while True:
            try:
                return FollowerLoop(service, setup, state, saved.start.version if saved else None).run()
            except StartOver as again:
                state = again.state
                if again.diverged:
                    diverged_after = [*diverged_after[1 - _MOST_DIVERGENCES :], state.steps]
                    # three times from the same weights: the settings are at fault, not the data
                    if diverged_after.count(state.steps) == _MOST_DIVERGENCES:
                        raise again.diverged from None
                    logger.warning("%s; going on from the last version, without the episodes since", again.diverged)
            saved = followed.saved()
            setup = new_setup(saved)


def _setup(
    algorithm: str, followed: FollowedPolicy, saved: Saved | None, given: PolicySpec | None, chosen: dict[str, Any]
) -> LearnerSetup:
    store = followed.store
    name = followed.name
    reference = chosen.get("start_from") or (name if store.current(name) else None)
    start = saved.start if saved else Start.load(store, reference) if reference else None
    if start is None:
        if given is None:
            raise InvalidInput("a new name needs `observation_space=` and `action_space=`, or else `start_from=`")
        return LearnerSetup.new(given, _for_one_step(followed, given, saved) | chosen, None, follows=True)
    if given:
        start.check_spaces(given.observation_space, given.action_space)
    spec = PolicySpec.like(algorithm, start.bundle.manifest)
    chosen = _for_one_step(followed, spec, saved) | chosen
    if saved:
        return LearnerSetup.resumed(spec, chosen, start, saved.state.steps)
    try:
        return LearnerSetup.new(spec, chosen, start, follows=True)
    except InvalidInput as error:
        if chosen.get("start_from"):
            raise
        setup = LearnerSetup.new(spec, chosen, None, follows=True)
        logger.warning("%s. Learning starts from nothing", error)
        return setup


def _for_one_step(followed: FollowedPolicy, spec: PolicySpec, saved: Saved | None) -> dict[str, Any]:
    """Raises the default entropy bonus for one-step choices.

    A network soon grows certain of those. It would then try no other action, and never notice the rewards change.
    """
    field = settings_on_log(spec.algorithm).model_fields.get("entropy_bonus")
    if field is None or not mask_size(spec.action_space) or not followed.store.reward_rules(followed.name).one_step:
        return {}
    was_chosen = saved and saved.start.bundle.manifest.settings.get("entropy_bonus") != field.default
    return {} if was_chosen else {"entropy_bonus": _ONE_STEP_ENTROPY_BONUS}


def _check_callers(setup: LearnerSetup, live: Start) -> None:
    """Fails at the start if every new version would break the live version's callers, and so be refused its trial."""
    manifest = live.bundle.manifest
    if manifest.output == "q_values" and setup.learner.output != "q_values":
        raise InvalidInput(
            f"callers of {live} may send an epsilon, which a network refuses: follow it with a table, or choose a new"
            " `name=`"
        )
    if setup.learner.state_tensors and not manifest.state:
        raise InvalidInput(f"callers of {live} send no state, so follow it with no memory, or choose a new `name=`")
