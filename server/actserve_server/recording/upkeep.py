"""What one process of a server does for the whole log: checking its place, merging, and deleting what is too old."""

import errno
import itertools
import json
import logging
import os
import random
import sys
import threading
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from actserve_policy.decisions.keys import ERASURES, HOUR, KINDS, UNFINISHED_ERASURE, hour_of, hours
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.store.blobs import Blobs, open_blobs
from actserve_policy.store.names import names_among
from actserve_server.settings import Settings

_EXPIRY_SECONDS = 600
_CLOSING = timedelta(minutes=5)
"""An hour is merged this long after its end, when few files are still on their way."""
_SPREAD = timedelta(minutes=10)  # so that one replica has usually done the work when the others look
_RECENT = timedelta(days=1)
_SWEEPS_PER_WHOLE_SWEEP = 7 * 24

logger = logging.getLogger(__name__)


def start_upkeep(location: str, settings: Settings) -> None:
    """Raises for a place that can never work. One that is full or unreachable may recover, so the server starts."""
    blobs = open_blobs(location)
    if blobs.location == open_blobs(settings.models).location:
        raise InvalidInput("--decisions is the store of --models, but the log needs a place of its own")
    if not blobs.remote:
        _check_folder(Path(blobs.location))
    age = None if settings.decisions_max_days is None else timedelta(days=settings.decisions_max_days)
    if age:
        threading.Thread(target=_expire_often, args=(blobs, age), name="log-expiry", daemon=True).start()
    if not settings.decisions_no_merge:
        threading.Thread(target=_merge_hourly, args=(blobs, age), name="log-merging", daemon=True).start()


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK | os.X_OK):
            raise OSError(errno.EACCES, "it is read-only, or belongs to another user")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise InvalidInput(f"--decisions needs a folder to write to, but {folder}: {error.strerror}") from None


def expire(blobs: Blobs, before: datetime) -> int:
    """Deletes the files whose rows are all from before then, and counts them. What is not the log's own stays."""
    deleted = 0
    for policy in names_among(blobs.list("")):
        for kind in KINDS:
            for hour in itertools.takewhile(lambda hour: hour.start < before, hours(blobs, policy, kind)):
                keys = [file.key for file in hour.files() if file.time < before]
                blobs.delete(*keys, *(hour.half_written() if hour.start + HOUR < before else ()))
                deleted += len(keys)
    return deleted


def _expire_often(blobs: Blobs, age: timedelta) -> None:
    while True:
        try:
            if deleted := expire(blobs, datetime.now(UTC) - age):
                logger.info("deleted old files of the decision log", extra={"files": deleted})
        except Exception as error:
            logger.error("old files of the decision log cannot be deleted", extra={"problem": str(error)})
        time.sleep(_EXPIRY_SECONDS)


def _merge_hourly(blobs: Blobs, age: timedelta | None) -> None:
    """Looks at the last day, and at the start and once a week at the whole log."""
    whole_sweep_due = 0
    for sweep in itertools.count():
        now = datetime.now(UTC)
        span = age if sweep >= whole_sweep_due else min(_RECENT, age or _RECENT)
        try:
            _merge(blobs, hour_of(now - span) if span else None, now - _CLOSING)
            if sweep >= whole_sweep_due:
                whole_sweep_due = sweep + _SWEEPS_PER_WHOLE_SWEEP
        except Exception as error:  # whatever the log holds, the server goes on
            logger.error("the decision log cannot be merged", extra={"problem": str(error)})
        next_sweep = hour_of(now - _CLOSING) + HOUR + _CLOSING + random.random() * _SPREAD
        time.sleep(max(0, (next_sweep - datetime.now(UTC)).total_seconds()))


def _merge(blobs: Blobs, since: datetime | None, before: datetime) -> None:
    """In a process of its own, so that calls do not wait for Python's lock, and its memory goes back at the end."""
    policies = [policy for policy in names_among(blobs.list("")) if _needs_merging(blobs, policy, since, before)]
    if not policies:
        return
    work = {"location": blobs.location, "since": since, "before": before}
    command = [sys.executable, "-P", "-m", "actserve_server.recording.merger", json.dumps(work, default=str), *policies]
    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, errors="replace", start_new_session=True) as merger:
        other_output = [line for line in merger.stdout or () if not _report(line)]
        if merger.wait():
            raise ActserveError(f"its merger ended with status {merger.returncode}: {''.join(other_output)[-1000:]}")


def _report(line: str) -> bool:
    """Logs what the merger says of one policy. False if the line is something else."""
    if not line.startswith('{"policy"'):
        return False
    outcome = json.loads(line)
    for problem in outcome.pop("problems"):
        logger.error("the decision log cannot be merged", extra={"policy": outcome["policy"], "problem": problem})
    if outcome["replaced"]:
        logger.info("merged files of the decision log", extra=outcome)
    return True


def _needs_merging(blobs: Blobs, policy: str, since: datetime | None, before: datetime) -> bool:
    for kind in KINDS:
        for hour in hours(blobs, policy, kind, since):
            if hour.start + HOUR > before:
                break
            if not hour.is_merged():
                return True
    return any(entry.startswith(UNFINISHED_ERASURE) for entry in blobs.list(f"{policy}/{ERASURES}"))
