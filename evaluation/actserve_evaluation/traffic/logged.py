"""Finds a canary's trial in a decision log."""

import contextlib
import logging
import os
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa

from actserve_evaluation.margins import Margin, check_margin
from actserve_evaluation.returns_file import read_episode_returns
from actserve_evaluation.traffic.assignments import COLUMNS, Assignments
from actserve_evaluation.traffic.drawn import DrawnEpisodes
from actserve_evaluation.traffic.groups import FirstValues
from actserve_evaluation.traffic.trial import CanaryTrial
from actserve_evaluation.traffic.verdict import TrafficComparison, judge_trial
from actserve_policy.decisions.reading import CLOCK_SKEW, DecisionLog
from actserve_policy.decisions.scanning import EpisodeScan
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.interface import Policy
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array
from actserve_policy.store import Store, parse_reference

Location: TypeAlias = str | os.PathLike[str]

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
    by: str | None = None,
) -> CanaryTrial:
    """The episodes of every period in which one of the two was live and the other the canary.

    Each side is a policy, `NAME@VERSION`, or `NAME` for the live version. `store` supplies the reward rules. If it has
    the policy, it also supplies the versions' digests and the trial's start, so that the older log is not read;
    otherwise the log's latest digests are used. `returns` is a CSV file of episode and return that replaces the log's
    rewards. `by` is a field of the observation to split the episodes by.
    """
    log, versions = _versions(baseline, candidate, decisions, store)
    rules = store.reward_rules(log.name) if store else RewardRules()
    rules = rules.with_sparse_rewards(sparse_rewards and returns is None)
    since = since or (_start(store, log.name, set(versions), rules) if store else None)
    given = None if returns is None else read_episode_returns(Path(returns))
    clock = time.time() - _WRITE_DELAY
    assignments = Assignments(*versions)
    # A file gives returns by episode id, whatever the rules call an episode.
    first_values = None if by is None else FirstValues(by, log, RewardRules() if given else rules, store, versions[1])

    def annotate(table: pa.Table, rows: Array) -> None:
        assignments(table, rows)
        if first_values:
            first_values.note(table, rows)

    columns = [*COLUMNS, "observation"] if first_values else COLUMNS
    scan = EpisodeScan(log, columns, annotate, rules, since=since, returns=given.by_episode if given else None)
    drawn = DrawnEpisodes(scan, first_values)
    if given and (unknown := len(given.by_episode) - drawn.rewarded):
        causes = "their ids differ, they are older than what was read, or the server logs only a share"
        listed = len(given.by_episode)
        logger.warning("the log has no decision of %d of the %d episodes in %s: %s", unknown, listed, returns, causes)

    digests = assignments.last_digests | (_stored_digests(store, log.name, versions) if store else {})
    periods, cells = assignments.cells(digests)
    trial = drawn.trial(
        log.name, versions, periods, cells, rules=rules, horizon=scan.horizon / 1e6, clock=clock, listed=bool(given)
    )
    conditions = {
        "decisions": log.blobs.location,
        "since": since and since.isoformat(),
        "sparse_rewards": sparse_rewards,
        "reward_rules": rules.model_dump(),
    }
    conditions |= given.conditions if given else {}
    return replace(trial, models=str(store.root) if store else "models", conditions=conditions)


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
        first = first or live
        second = second or live
    if first == second:
        raise InvalidInput(f"both sides are {name}@{first}; name the canary, and the version that was live beside it")
    return log, (first, second)


def _start(store: Store, name: str, versions: set[int], rules: RewardRules) -> datetime | None:
    """The time to read the log from: somewhat before the two versions first shared the traffic.

    The search of the releases stops at the time when the newer version was made.
    """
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
