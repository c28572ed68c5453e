"""`train_on_traffic`: from a decision log to published versions."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from actserve_evaluation.environments.space_spelling import SpaceLike, read_space
from actserve_evaluation.estimates import estimate
from actserve_policy.decisions.held_back import joined
from actserve_policy.decisions.imports import names_of
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store, check_name, parse_reference
from actserve_trainer.catalogue import settings_on_log
from actserve_trainer.following.starting import follow_log
from actserve_trainer.following.status import FollowerStatus
from actserve_trainer.run.folders import locked, new_run_folder, work_folder
from actserve_trainer.run.loop import Progress, Run
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import stop_on_signal
from actserve_trainer.settings.resolving import given_settings
from actserve_trainer.traffic.fixed import read_steps
from actserve_trainer.traffic.held_back import HeldBack
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.outcome import TrafficResult
from actserve_trainer.traffic.policy_spec import PolicySpec
from actserve_trainer.traffic.settings import check_used
from actserve_trainer.training import Interrupted, Published


def train_on_traffic(
    algorithm: str,
    decisions: str | os.PathLike[str],
    *,
    name: str | None = None,
    models: str | os.PathLike[str] = "models",
    follow: bool = False,
    canary: float | None = None,
    observation_space: SpaceLike | None = None,
    action_space: SpaceLike | None = None,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    config: str | os.PathLike[str] | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_status: Callable[[FollowerStatus], None] | None = None,
    **settings: Any,
) -> TrafficResult:
    """Learns from the episodes in a server's decision log, a folder or a bucket.

    It reads the log of `start_from`, or else of `name`, from `since` on, and publishes one version, which does not go
    live. Its score is an estimate from episodes that were held back. `returns` may hold whole episodes' returns by
    their ids, in place of logged rewards. At Ctrl-C or SIGTERM it publishes what it has, and raises `Interrupted`.

    With `follow`, it creates `name` from `start_from` or the two spaces, learns as episodes arrive, and makes each
    version live. With `canary`, a percentage, it puts them on trial instead, so it may follow any name. It returns on
    Ctrl-C or SIGTERM, or after `steps` or `max_seconds`. The same call goes on from there, or after a kill.

    `settings` are those of `actserve train ALGORITHM --help`, and win over the ones in the TOML file `config`.
    """
    kind = settings_on_log(algorithm)
    chosen = given_settings(algorithm, settings, Path(config) if config else None, kind)
    check_used(kind, chosen, follow, canary is not None)
    source = parse_reference(str(chosen["start_from"]))[0] if chosen.get("start_from") else None
    if not (name := name or source):
        raise InvalidInput("`name=` or `start_from=` is needed, to say which policy learns")
    if (observation_space is None) != (action_space is None):
        raise InvalidInput("`observation_space=` and `action_space=` are needed together")
    given = None
    if observation_space is not None and action_space is not None:
        given = PolicySpec(algorithm, read_space(observation_space), read_space(action_space))
    store = Store(models)
    log = DecisionLog(decisions, check_name(name) if follow else source or name)
    runs = work_folder(store, check_name(name), work_dir) / "runs"
    if not follow:
        if given:
            raise InvalidInput("the log holds the spaces, so `observation_space=` has no use without `follow=True`")
        return _learn_once(algorithm, store, log, name, chosen, since, returns, runs, on_progress)
    if since or returns is not None:
        raise InvalidInput(
            f"`{'since' if since else 'returns'}=` has no use with `follow=True`, which reads what is new"
        )
    return follow_log(
        algorithm,
        store,
        log,
        given,
        chosen,
        canary=canary,
        folder=runs / "following",
        on_progress=on_progress,
        on_status=on_status,
    )


def _learn_once(
    algorithm: str,
    store: Store,
    log: DecisionLog,
    name: str,
    chosen: dict[str, Any],
    since: datetime | None,
    returns: Mapping[str, float] | None,
    runs: Path,
    on_progress: Callable[[Progress], None] | None,
) -> TrafficResult:
    start = Start.load(store, chosen["start_from"]) if chosen.get("start_from") else None
    earlier = start or (Start.load(store, name) if store.current(name) else None)
    if earlier:
        earlier.check_spaces(*log.spaces)
    spec = PolicySpec(algorithm, *log.spaces, earlier.bundle.manifest if earlier else None, names_of(log))
    store.check_publishable(name, *log.spaces)
    setup = LearnerSetup.new(spec, chosen, start)
    settings = setup.settings
    logged = read_steps(log, store, spec, setup.learner.needs, settings, since, returns, settings.hold_back)
    steps = logged.steps
    setup.learner.take_log(steps, settings.passes)
    trained_on = joined(setup.trained_on, logged.rows)
    # Only SampleAction logs probabilities, so these callers will draw the new version's actions too.
    estimator = partial(
        estimate, log=log, rules=logged.rules, sample=True, since=logged.began, returns=returns, models=str(store.root)
    )
    judge = HeldBack(setup, logged, trained_on, estimator)
    run = Run(setup.learner, judge, settings)
    with locked(new_run_folder(runs)) as folder, stop_on_signal() as stop:
        ending = run.learn(folder, on_progress, stop)
        trained = run.finish(ending, stop, setup.recorded(len(steps)), trained_on=trained_on)
        version = store.publish(name, trained.bundle, release=False)
    if stop.is_set():
        raise Interrupted(Published(**vars(trained), name=name, version=version, run_folder=folder))
    return TrafficResult(
        name=name,
        version=version,
        steps=len(steps),
        episodes=len(steps.ends),
        left_out=logged.left_out,
        ending=trained.ending,
        history=trained.history,
        held_back=logged.held_back,
        estimate=judge.estimate and replace(judge.estimate, policy=f"{name}@{version}"),
        why_no_estimate=judge.refusal,
    )
