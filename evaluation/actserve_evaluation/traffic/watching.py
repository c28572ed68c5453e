"""One look at a policy's canary, and the release that its traffic calls for. Nothing is kept between looks."""

import contextlib
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from typing import Literal, TypeAlias

from actserve_evaluation.margins import Margin, check_margin
from actserve_evaluation.traffic.logged import Location, compare_traffic
from actserve_evaluation.traffic.verdict import TrafficComparison
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.durations import duration_text
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.store import Store
from actserve_policy.store.releases import Release, ReleaseLog

Change: TypeAlias = Literal["promote", "withdraw"]

DEFAULT_MAX_TRIAL = 7 * 86_400


@dataclass(frozen=True, kw_only=True)
class WatchTerms:
    promote: bool = False
    """Whether a canary that is better goes live."""
    margin: Margin = None
    """If it is given, a canary within it is promoted too. By default none is, since small losses add up."""
    max_trial: float = DEFAULT_MAX_TRIAL
    """Seconds after which a canary that is still undecided is withdrawn."""

    def __post_init__(self) -> None:
        check_margin(self.margin)
        if not self.max_trial > 0:
            raise InvalidInput(f"`max_trial=` is {self.max_trial:g}, but a trial needs some time")


@dataclass(frozen=True, kw_only=True)
class Look:
    live: int
    canary: int
    trial_seconds: float
    comparison: TrafficComparison | None
    """None while the log has no decision of the policy."""
    change: Change | None = None
    """What this look did."""
    reason: str | None = None


class _Overtaken(Exception):
    """Somebody else has ended the trial since it was looked at."""


def look(store: Store, name: str, decisions: Location, terms: WatchTerms | None = None) -> Look | None:
    """Judges the canary, and promotes or withdraws it if that is due. None if there is no canary."""
    terms = terms or WatchTerms()
    number, current = store.releases(name).current()
    if current is None or current.canary is None:
        return None
    canary = current.canary.version
    seconds = (datetime.now(UTC) - _trial_start(store.releases(name), number, current)).total_seconds()
    comparison = None
    if DecisionLog(decisions, name).has_decisions():
        comparison = compare_traffic(f"{name}@{canary}", f"{name}@{current.live}", decisions, terms.margin, store=store)
    seen = Look(live=current.live, canary=canary, trial_seconds=seconds, comparison=comparison)
    due = _due(seen, terms)
    if due is None:
        return seen

    def check_same_trial(now: Release | None) -> None:
        """A promotion must not undo a rollback, nor a withdrawal take down a version that has gone live."""
        if now is None or not _same_trial(now, current):
            raise _Overtaken

    change, reason = due
    evidence = {"reason": reason} | ({"comparison": asdict(comparison)} if comparison else {})
    try:
        if change == "promote":
            # Whoever started the trial has settled whether callers are ready for this version.
            force = bool(current.evidence.get("forced"))
            digest = current.canary_digest
            store.promote(name, canary, evidence, force=force, digest=digest, precondition=check_same_trial)
        else:
            store.rollback(f"{name}@{canary}", evidence, precondition=check_same_trial)
    except _Overtaken:
        return seen
    return replace(seen, change=change, reason=reason)


def _due(seen: Look, terms: WatchTerms) -> tuple[Change, str] | None:
    verdict = seen.comparison.verdict if seen.comparison else "inconclusive"
    if verdict == "worse":
        return "withdraw", "its traffic shows that it is worse"
    if verdict == "better" or (verdict == "within margin" and terms.margin is not None):
        return ("promote", f"its traffic shows that it is {verdict}") if terms.promote else None
    if seen.trial_seconds >= terms.max_trial:
        return "withdraw", f"it was still undecided after {duration_text(terms.max_trial)}"
    return None


def _same_trial(one: Release, other: Release) -> bool:
    return one.live == other.live and one.versions.keys() == other.versions.keys()


def _trial_start(releases: ReleaseLog, number: int, current: Release) -> datetime:
    """A change of the canary's share does not start its trial again."""
    with contextlib.suppress(BrokenBundle):
        while number > 1 and _same_trial(releases.read(number - 1), current):
            number -= 1
    return releases.written(number)
