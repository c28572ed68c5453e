"""The local folders that runs work in: which one to resume, and the lock that gives it to one process."""

import contextlib
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import filelock

from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.store import Store
from actserve_trainer.run.checkpoints import FILE, Job
from actserve_trainer.settings.run import OPERATING, RunSettings

logger = logging.getLogger(__name__)


class InUse(ActserveError):
    """Another process works in the folder."""


def work_folder(store: Store, name: str, work_dir: str | os.PathLike[str] | None) -> Path:
    """Where a name's runs and sweeps keep their files: beside its versions, unless those are in a bucket."""
    return Path(work_dir or ("runs" if store.blobs.remote else store.blobs.location)).absolute() / name


def new_run_folder(runs: Path) -> Path:
    return runs / f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Makes the folder, and holds it until the block or the process ends."""
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InUse(f"another process is working in {folder}: wait for it, or stop it") from None
    except OSError as error:
        raise ActserveError(f"cannot write to {folder}: {error.strerror}") from None
    try:
        yield folder
    finally:
        lock.release()


def folder_to_resume(runs: Path, algorithm: str, env: str, settings: RunSettings, chosen: Iterable[str]) -> Path | None:
    """The newest unfinished run of this job. Raises if there are only other jobs': a setting was probably forgotten."""
    asked = settings.model_dump(mode="json", fallback=repr)  # what JSON cannot hold is refused when the run is made
    job = Job(algorithm=algorithm, env=env, settings=asked, chosen=list(chosen))
    obstacles: list[ActserveError] = []
    for folder in sorted((path.parent for path in runs.glob(f"*/{FILE}")), reverse=True):
        try:
            changes = _changes(Job.load(folder), job)
            if not changes:
                return folder
            with locked(folder):  # a run that is going on elsewhere is no sign of a mistake
                message = f"cannot resume {folder} with other settings ({'; '.join(changes)})"
                obstacles.append(InvalidInput(f"{message}: repeat them, or delete that folder"))
        except InUse:
            continue
        except ActserveError as error:
            obstacles.append(error)
    if obstacles:
        raise obstacles[0]
    logger.info("there is no checkpoint to resume, so training starts from the beginning")
    return None


def _changes(saved: Job, job: Job) -> list[str]:
    """The settings that the user now gives differently. Defaults that have changed since do not count."""
    chosen = {*saved.chosen, *job.chosen} - OPERATING
    if job.settings["device"] == "auto":
        chosen.discard("device")
    pairs: dict[str, tuple[object, object]] = {
        "algorithm": (saved.algorithm, job.algorithm),
        "env": (saved.env, job.env),
    }
    pairs |= {key: (saved.settings.get(key), value) for key, value in job.settings.items() if key in chosen}
    return [f"{key} was {then}, and is {now}" for key, (then, now) in pairs.items() if then != now]
