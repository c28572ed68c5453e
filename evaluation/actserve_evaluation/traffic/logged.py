"""Finds a canary's trial in a decision log."""

import array
import contextlib
import logging
import os
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from actserve_evaluation.margins import Margin, check_margin
from actserve_evaluation.returns_file import read_episode_returns
from actserve_evaluation.traffic.assignments import COLUMNS, Assignments
from actserve_evaluation.traffic.trial import CanaryTrial, EpisodeStatus
from actserve_evaluation.traffic.verdict import TrafficComparison, judge_trial
from actserve_policy.decisions.episodes import EpisodeState, LoggedEpisodes, Mark
from actserve_policy.decisions.fit import patience
from actserve_policy.decisions.reading import CLOCK_SKEW, DecisionLog
from actserve_policy.decisions.scanning import EpisodeScan
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.interface import Policy
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array
from actserve_policy.store import Store, parse_reference

Location: TypeAlias = str | os.PathLike[str]

_KEPT = {
    "cells": "i",
    "keys": "Q",
    "starts": "d",
    "spans": "f",
    "states": "B",
    "marks": "B",
    "returns": "d",
    "ignored": "f",
}
_WRITE_DELAY = 5
"""Seconds within which a server has written what it was told."""
_LOOK_BACK = timedelta(days=1)
"""The most time before a trial that is read too, to learn how long episodes take."""

logger = logging.getLogger(__name__)


def compare_traffic(
    candidate: Policy | str, baseline: Policy | str, decisions: Location, margin: Margin = None, **options: Any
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

    Each is a policy, `NAME@VERSION`, or `NAME` for the live version. A `store` has the reward rules. If it has the
    policy, it says which models those stand for, and when their trial began, which spares reading the older log.
    Otherwise the log's last word on them counts. `returns` is a CSV file of episode and return, which takes the place
    of the log's rewards.
    """
    log, versions = _versions(baseline, candidate, decisions, store)
    rules = store.reward_rules(log.name) if store else RewardRules()
    rules = rules.with_sparse_rewards(sparse_rewards and returns is None)
    since = since or (_start(store, log.name, set(versions), rules) if store else None)
    given = None if returns is None else read_episode_returns(Path(returns))
    clock = time.time() - _WRITE_DELAY
    assignments = Assignments(*versions)
    scan = EpisodeScan(log, COLUMNS, assignments, rules, since=since, returns=given.by_episode if given else None)
    drawn = DrawnEpisodes(scan)
    if given and (unknown := len(given.by_episode) - drawn.rewarded):
        causes = "their ids differ, they are older than what was read, or the server logs only a share"
        listed = len(given.by_episode)
        logger.warning("the log has no decision of %d of the %d episodes in %s: %s", unknown, listed, returns, causes)

    digests = assignments.last_digests | (_stored_digests(store, log.name, versions) if store else {})
    periods, cells = assignments.cells(digests)
    arrays = drawn.columns
    arrays["cells"] = cells[arrays["cells"]]
    if not (wanted := arrays["cells"] >= 0).all():
        wanted &= arrays["starts"] > arrays["starts"][~wanted].max()  # one side may have had the same model then
        logger.warning("%d episodes are left out, as other models had these numbers then", np.count_nonzero(~wanted))
        arrays = {name: arrays.pop(name)[wanted] for name in _KEPT}
    conditions = {
        "decisions": log.blobs.location,
        "since": since and since.isoformat(),
        "sparse_rewards": sparse_rewards,
        "reward_rules": rules.model_dump(),
    }
    horizon = scan.horizon / 1e6
    return CanaryTrial(
        name=log.name,
        candidate=f"{log.name}@{versions[1]}",
        baseline=f"{log.name}@{versions[0]}",
        periods=periods,
        cells=arrays["cells"],
        keys=arrays["keys"],
        starts=arrays["starts"],
        spans=arrays["spans"],
        states=arrays["states"],
        marks=arrays["marks"],
        returns=arrays["returns"],
        ignored=arrays["ignored"],
        now=horizon if given or rules.window else max(clock, drawn.last_record),
        patience=drawn.patience,
        last_reward=None if given else horizon,
        slowest_reward=drawn.slowest_reward,
        revisable=drawn.revised and not rules.window and rules.combine != "first",
        rules=rules,
        models=str(store.root) if store else "models",
        conditions=conditions | (given.conditions if given else {}),
    )


class DrawnEpisodes:
    """The columns of the episodes that the canary's draw assigned, and what all episodes show of the callers' pace."""

    def __init__(self, parts: Iterable[LoggedEpisodes]) -> None:
        self.rewarded = 0
        self.revised = False
        self.last_record = 0.0
        self.slowest_reward = 0.0
        kept = {name: array.array(code) for name, code in _KEPT.items()}  # they grow in place, unlike numpy's
        durations = array.array("f")
        for part in parts:
            self.rewarded += int(np.count_nonzero(part.marks & np.uint8(Mark.REWARDED)))
            self.revised |= bool((part.marks & np.uint8(Mark.REVISED)).any())
            self.last_record = max(self.last_record, part.latest.max(initial=0) / 1e6)
            self.slowest_reward = max(self.slowest_reward, part.delays.max(initial=0) / 1e6)
            columns = _columns(part)
            durations.frombytes(columns["spans"][part.states == EpisodeState.WHOLE].tobytes())
            drawn = np.flatnonzero(part.first["label"])
            for name, so_far in kept.items():
                so_far.frombytes(columns[name][drawn].astype(so_far.typecode).tobytes())
        self.patience = patience(np.asarray(durations))
        self.columns = {name: np.asarray(column) for name, column in kept.items()}


def _columns(episodes: LoggedEpisodes) -> dict[str, Array]:
    return {
        "cells": episodes.first["label"],
        "keys": episodes.first["key"],
        "starts": episodes.first["time"] / 1e6,
        "spans": ((episodes.latest - episodes.first["time"]) / 1e6).astype(np.float32),
        "states": np.where(episodes.one_version, episodes.states, EpisodeStatus.MIXED),
        "marks": episodes.marks,
        "returns": episodes.returns,
        "ignored": episodes.ignored.clip(max=np.finfo(np.float32).max),
    }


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


def _start(store: Store, name: str, versions: set[int], rules: RewardRules) -> datetime | None:
    """A while before the two first shared the traffic. No release from before the newer one was made is read."""
    made = None
    with contextlib.suppress(BrokenBundle, NotFound):
        made = store.manifest(name, max(versions)).created
    begun = None
    releases = store.releases(name)
    for number in reversed(releases.numbers()):
        with contextlib.suppress(BrokenBundle):
            release = releases.read(number)
            if set(release.versions) == versions:
                begun = release.created
            elif begun and made and release.created and release.created < made - CLOCK_SKEW:
                break
    # An episode that was silent for a whole window is over, so none from before then reaches into the trial.
    look_back = min(_LOOK_BACK, timedelta(seconds=rules.window) + CLOCK_SKEW) if rules.window else _LOOK_BACK
    return begun and begun - look_back


def _stored_digests(store: Store, name: str, versions: tuple[int, int]) -> dict[int, str]:
    return {side: digest for side, digest in enumerate(map(store.bundles(name).digest, versions)) if digest}
