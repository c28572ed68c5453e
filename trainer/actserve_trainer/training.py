"""`train`: from an environment to a published version."""

import contextlib
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import EnvSource, source_id
from actserve_evaluation.tasks import Variant, default_name
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.store import Store, check_name, parse_reference
from actserve_trainer.run import checkpoints
from actserve_trainer.run.checkpoints import Checkpoint, Job
from actserve_trainer.run.folders import folder_to_resume, locked, new_run_folder, work_folder
from actserve_trainer.run.loop import Progress, Trained
from actserve_trainer.run.provenance import provenance_of
from actserve_trainer.run.simulator_run import SimulatorRun
from actserve_trainer.run.starting import Start
from actserve_trainer.run.stopping import stop_on_signal
from actserve_trainer.settings.resolving import given_settings, resolve_settings
from actserve_trainer.settings.run import FOLLOW, OPERATING, RunSettings
from actserve_trainer.settings.sac import OffPolicySettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Published(Trained):
    name: str
    version: int
    run_folder: Path
    """Holds the TensorBoard logs, and the checkpoint of a run that was interrupted."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. Its best policy so far is published but not released; `resume=True` goes on."""

    def __init__(self, published: Published) -> None:
        super().__init__(f"the best policy so far is {published.name}@{published.version}")
        self.published = published


def train(
    algorithm: str,
    env: EnvSource,
    *,
    name: str | None = None,
    models: str | os.PathLike[str] = "models",
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    work_dir: str | os.PathLike[str] | None = None,
    decisions: str | os.PathLike[str] | None = None,
    since: datetime | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **settings: Any,
) -> Published:
    """Trains a policy, and publishes it as the name's next version. It goes live if the name has nothing live.

    `env` is a gymnasium id, `module:Id-v0`, `file.py:factory`, or a function that makes an environment.
    `settings` are those of `actserve train ALGORITHM --help`, and win over the ones in the TOML file `config`.
    `work_dir` is where checkpoints and logs go: by default the store, or `runs` if that is a bucket.
    With `decisions`, an algorithm with a replay buffer also learns from the log of `start_from`, or else of `name`.
    """
    chosen = given_settings(algorithm, settings, Path(config) if config else None)
    resolved = resolve_settings(algorithm, source_id(env), chosen)
    name = policy_name(algorithm, env, name, resolved.start_from)
    if decisions and not isinstance(resolved, OffPolicySettings):
        raise InvalidInput(f"{algorithm} cannot learn from a log and an environment at once, but sac can")
    if since and not decisions:
        raise InvalidInput("`since=` has no use without `decisions=`")
    store = Store(models)
    runs = work_folder(store, name, work_dir) / "runs"
    with contextlib.ExitStack() as stack:
        folder = folder_to_resume(runs, algorithm, source_id(env), resolved, chosen) if resume else None
        start = None
        if folder:
            checkpoint = Checkpoint.load(stack.enter_context(locked(folder)))
            resolved = _as_saved(resolved, checkpoint.job)
        elif resolved.start_from:
            start = Start.load(store, resolved.start_from)
            with start.blamed():
                resolved = resolve_settings(algorithm, source_id(env), chosen, start=start.bundle.manifest)
        run = stack.enter_context(contextlib.closing(SimulatorRun(algorithm, env, resolved, chosen, store=store)))
        stop = stack.enter_context(stop_on_signal())
        store.check_publishable(name, run.policy_space, run.task.action_space)
        run.find_teacher(store)
        if folder:
            try:
                run.restore(checkpoint)
            except KeyError as error:
                raise checkpoints.damaged(folder, f"it lacks {error}") from error
        else:
            if decisions:
                run.take_log(decisions, start.name if start else name, store, since)
            if start:
                run.start_from(start, stop)
            folder = stack.enter_context(locked(new_run_folder(runs)))
        trained = run.train(folder, on_progress, stop)
        version = store.publish(name, trained.bundle)
        if trained.ending != "interrupted":
            (folder / checkpoints.FILE).unlink()
    published = Published(**vars(trained), name=name, version=version, run_folder=folder)
    if stop.is_set():  # even if the signal came too late to cut training short, the caller must hear of it
        raise Interrupted(published)
    return published


def _as_saved(settings: RunSettings, saved: Job) -> RunSettings:
    """A run goes on with the settings that it began with."""
    began = settings.AS_FIRST_RELEASED | saved.settings
    kept = {key: value for key, value in began.items() if key in type(settings).model_fields}
    return type(settings).model_validate(kept | settings.model_dump(include=OPERATING))


def policy_name(algorithm: str, env: EnvSource, name: str | None, start_from: str | None) -> str:
    if name is not None:
        return check_name(name)
    return parse_reference(start_from)[0] if start_from else default_name(algorithm, env)


def finished_version(
    store: Store, name: str, algorithm: str, env: EnvSource, config: Path | None = None, **settings: Any
) -> int | None:
    """The newest whole version whose run finished, unless it records another environment than `train` would use.

    A GPU that is asked for by name must have trained it, too. Versions that were learnt from a log are passed over.
    """
    for version in reversed(store.versions(name)):
        with contextlib.suppress(BrokenBundle, NotFound):
            manifest = store.bundle(name, version).manifest
            if manifest.ending != "interrupted" and FOLLOW not in manifest.settings:
                break
    else:
        return None
    if manifest.env is None:
        return version
    resolved = resolve_settings(algorithm, source_id(env), settings, config)
    if resolved.device == "cuda" and manifest.settings.get("device") != "cuda":
        logger.info("%s@%d was not trained on a GPU", name, version)
        return None
    make_env = resolved.env_maker(env, store.load)
    recorded = manifest.provenance and manifest.provenance.source_sha256
    if Variant(env).is_recorded_by(manifest.info(name, version)):
        checked = check(EnvRecipe(make_env, resolved.masks), resolved.concurrency, quiet=True)
        spec = checked.spec
        same = spec.model_dump(mode="json", exclude={"id"}) == manifest.env.model_dump(mode="json", exclude={"id"})
        if same and (not recorded or recorded == provenance_of(checked).source_sha256):
            return version
    logger.info("%s@%d was trained on another environment, or on other code for it", name, version)
    return None
