"""`train_on_traffic`: from a decision log to published versions."""

import os
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from actserve_policy.bundle.manifest import History
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store, check_name, parse_reference
from actserve_trainer.catalogue import on_traffic
from actserve_trainer.importing.given_spaces import SpaceLike, read_space
from actserve_trainer.run.curve import CurveRecorder
from actserve_trainer.run.folders import locked, work_folder
from actserve_trainer.run.loop import Progress
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import stop_on_signal
from actserve_trainer.settings.resolving import given_settings
from actserve_trainer.traffic.fixed import fit, read_steps
from actserve_trainer.traffic.followed_policy import FollowedPolicy
from actserve_trainer.traffic.following import Following
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import Learnt
from actserve_trainer.traffic.policy_spec import PolicySpec
from actserve_trainer.traffic.settings import check_used


def train_on_traffic(
    algorithm: str,
    decisions: str | os.PathLike[str],
    *,
    name: str | None = None,
    models: str | os.PathLike[str] = "models",
    follow: bool = False,
    observation_space: SpaceLike | None = None,
    action_space: SpaceLike | None = None,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    config: str | os.PathLike[str] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Learnt:
    """Learns from the episodes in a server's decision log, a folder or a bucket.

    It reads the log of `start_from`, or else of `name`, from `since` on, and publishes one version, which does not go
    live. `returns` may hold whole episodes' returns by their ids, in place of logged rewards.

    With `follow`, it creates `name` from `start_from` or the two spaces, learns as episodes arrive, and makes each
    version live. It returns on Ctrl-C or SIGTERM, or after `steps` or `max_seconds`, and leaves the best version live.
    The same call resumes a run that was killed.

    `settings` are those of `actserve train ALGORITHM --help`, and win over the ones in the TOML file `config`.
    """
    kind = on_traffic(algorithm).settings
    chosen = given_settings(algorithm, settings, Path(config) if config else None, kind)
    check_used(kind, chosen, follow)
    source = parse_reference(str(chosen["start_from"]))[0] if chosen.get("start_from") else None
    if not (name := name or source):
        raise InvalidInput("`name=` or `start_from=` is needed, to say which policy learns")
    if (observation_space is None) != (action_space is None):
        raise InvalidInput("`observation_space=` and `action_space=` are needed together")
    given = None
    if observation_space is not None and action_space is not None:
        given = PolicySpec.of(algorithm, read_space(observation_space), read_space(action_space))
    store, log = Store(models), DecisionLog(decisions, check_name(name) if follow else source or name)
    if not follow:
        if given:
            raise InvalidInput("the log holds the spaces, so `observation_space=` has no use without `follow=True`")
        return _learn_once(algorithm, store, log, check_name(name), chosen, since, returns, on_progress)
    if since or returns is not None:
        raise InvalidInput(
            f"`{'since' if since else 'returns'}=` has no use with `follow=True`, which reads what is new"
        )
    followed = FollowedPolicy(store, name)
    setup = _to_follow(algorithm, store, followed, given, chosen)
    with locked(work_folder(store, name, work_dir) / "runs" / "following") as folder, stop_on_signal() as stop:
        return Following(setup, followed, log).run(folder, stop, on_progress)


def _learn_once(
    algorithm: str,
    store: Store,
    log: DecisionLog,
    name: str,
    chosen: dict[str, Any],
    since: datetime | None,
    returns: Mapping[str, float] | None,
    on_progress: Callable[[Progress], None] | None,
) -> Learnt:
    start = Start.load(store, chosen["start_from"]) if chosen.get("start_from") else None
    earlier = start or (Start.load(store, name) if store.current(name) else None)
    spec = PolicySpec(algorithm, *log.spaces)
    if earlier:
        earlier.check_spaces(*log.spaces)
        spec = PolicySpec.like(algorithm, earlier.bundle.manifest)
    store.check_publishable(name, *log.spaces)
    setup = LearnerSetup.new(spec, chosen, start)
    steps, left_out = read_steps(log, spec, setup.settings, since, returns)
    fit(setup.learner, steps, setup.settings.max_seconds, on_progress)
    curve = CurveRecorder()
    curve.add(steps.summary())
    version = store.publish(name, setup.bundle(len(steps), curve.curve(), "budget"), release=False)
    return Learnt(name, version, len(steps), len(steps.ends), left_out, "budget", History(training=curve.curve()))


def _to_follow(
    algorithm: str, store: Store, followed: FollowedPolicy, given: PolicySpec | None, chosen: dict[str, Any]
) -> LearnerSetup:
    reference = f"{followed.name}@{followed.live}" if followed.state else chosen.get("start_from")
    if not reference:
        if given is None:
            raise InvalidInput("a new name needs `observation_space=` and `action_space=`, or else `start_from=`")
        return LearnerSetup.new(given, chosen, None, follows=True)
    start = Start.load(store, reference)
    if given:
        start.check_spaces(given.observation_space, given.action_space)
    spec = PolicySpec.like(algorithm, start.bundle.manifest)
    if followed.state:
        return LearnerSetup.resumed(spec, chosen, start, followed.state.steps)
    return LearnerSetup.new(spec, chosen, start, follows=True)
