"""Finds a canary's trial in a decision log."""

import array
import logging
import math
import os
import time
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from actserve_evaluation.comparison import check_margin
from actserve_evaluation.returns_file import read_episode_returns
from actserve_evaluation.traffic.assignments import COLUMNS, Assignments
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus
from actserve_evaluation.traffic.verdict import TrafficComparison, judge_trial
from actserve_policy.decisions.episodes import EpisodeState
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.scanning import scan_episodes
from actserve_policy.errors import InvalidInput
from actserve_policy.interface import Policy
from actserve_policy.store import Store, parse_reference

Location: TypeAlias = str | os.PathLike[str]

_KEPT = {"cells": "i", "keys": "Q", "starts": "d", "spans": "f", "states": "B", "returns": "d"}
_SLOWEST = 0.999
_WRITE_DELAY = 5
"""Seconds within which a server has written what it was told."""
_LOOK_BACK = timedelta(days=1)
"""The time before a trial that is read too, to learn how long episodes take."""

logger = logging.getLogger(__name__)


def compare_traffic(
    candidate: Policy | str, baseline: Policy | str, decisions: Location, margin: float | None = None, **options: Any
) -> TrafficComparison:
    """The verdict on two versions of a name. The other arguments are those of `read_trial`."""
    check_margin(margin)
    return judge_trial(read_trial(candidate, baseline, decisions, **options), margin)


def read_trial(
    candidate: Policy | str,
    baseline: Policy | str,
    decisions: Location,
    *,
    store: Store | None = None,
    since: datetime | None = None,
    returns: Location | None = None,
    sparse_rewards: bool = False,
) -> CanaryTrial:
    """The episodes of every period in which one of the two was live and the other the canary.

    Each is a policy, `NAME@VERSION`, or `NAME` for the live version. A `store` says which models those stand for, and
    when their trial began, which spares reading the older log. Without one the log's last word on them counts.
    `returns` is a CSV file of episode and return, which takes the place of the log's rewards.
    """
    log, versions = _versions(baseline, candidate, decisions, store)
    since = since or (_start(store, log.name, set(versions)) if store else None)
    given = None if returns is None else read_episode_returns(Path(returns))
    now, assignments = time.time() - _WRITE_DELAY, Assignments(*versions)
    kept = {name: array.array(code) for name, code in _KEPT.items()}  # they grow in place, unlike numpy's
    durations, ended, last_record, last_finish = array.array("f"), 0, 0.0, 0.0
    for part in scan_episodes(
        log,
        COLUMNS,
        assignments,
        since=since,
        returns=given.by_episode if given else None,
        sparse_rewards=sparse_rewards,
    ):
        starts, ends, whole = part.first["time"] / 1e6, part.latest / 1e6, part.states == EpisodeState.WHOLE
        spans = (ends - starts).astype(np.float32)
        durations.frombytes(spans[whole].tobytes())
        ended += int(np.count_nonzero(part.states != EpisodeState.UNFINISHED))
        last_record, last_finish = ends.max(initial=last_record), ends[whole].max(initial=last_finish)
        states = np.select(
            [~part.one_version, part.unrewarded], [EpisodeStatus.MIXED, EpisodeStatus.UNREWARDED], part.states
        )
        columns = part.first["label"], part.first["key"], starts, spans, states, part.returns
        drawn = np.flatnonzero(part.first["label"])
        for so_far, column in zip(kept.values(), columns, strict=True):
            so_far.frombytes(column[drawn].astype(so_far.typecode).tobytes())
    patience = float(np.quantile(durations, _SLOWEST, method="higher")) if durations else math.inf
    del durations
    if given and (unknown := len(given.by_episode) - ended):
        causes = "their ids differ, they are older than what was read, or the server logs only a share"
        logger.warning(
            "the log has no decision of %d of the %d episodes in %s: %s", unknown, ended + unknown, returns, causes
        )

    digests = assignments.last_digests | (_stored_digests(store, log.name, versions) if store else {})
    periods, cells = assignments.cells(digests)
    arrays = {name: np.asarray(kept.pop(name)) for name in _KEPT}
    arrays["cells"] = cells[arrays["cells"]]
    if not (wanted := arrays["cells"] >= 0).all():
        wanted &= arrays["starts"] > arrays["starts"][~wanted].max()  # one side may have had the same model then
        logger.warning("%d episodes are left out, as other models had these numbers then", np.count_nonzero(~wanted))
        arrays = {name: arrays.pop(name)[wanted] for name in _KEPT}
    conditions = {
        "decisions": log.blobs.location,
        "since": since and since.isoformat(),
        "sparse_rewards": sparse_rewards,
    }
    return CanaryTrial(
        f"{log.name}@{versions[1]}",
        f"{log.name}@{versions[0]}",
        periods,
        **arrays,
        now=last_finish if given else max(now, last_record),  # a file knows nothing of the time after it was made
        patience=patience,
        conditions=conditions | (given.conditions if given else {}),
    )


def _versions(
    baseline: Policy | str, candidate: Policy | str, decisions: Location, store: Store | None
) -> tuple[DecisionLog, tuple[int, int]]:
    (name, first), (other_name, second) = (
        parse_reference(side) if isinstance(side, str) else (side.info.name, side.info.version)
        for side in (baseline, candidate)
    )
    if name != other_name:
        raise InvalidInput(f"traffic compares two versions of one policy, but these are {other_name} and {name}")
    log = DecisionLog(decisions, name)
    log.check_exists()
    if first is None or second is None:
        release = store.current(name) if store else None
        live = release.live if release else log.newest(["live_version"])[0]["live_version"][-1].as_py()
        first, second = first or live, second or live
    if first == second:
        raise InvalidInput(f"both sides are {name}@{first}; name the canary, and the version that was live beside it")
    return log, (first, second)


def _start(store: Store, name: str, versions: set[int]) -> datetime | None:
    begun = next((entry.created for entry in store.releases(name).entries() if set(entry.versions) == versions), None)
    return begun and begun - _LOOK_BACK


def _stored_digests(store: Store, name: str, versions: tuple[int, int]) -> dict[int, str]:
    return {side: digest for side, digest in enumerate(map(store.bundles(name).digest, versions)) if digest}
