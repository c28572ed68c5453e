"""The gate before a release: a version goes live only if it is shown to be no worse than the one that is live."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from actserve_evaluation.comparison import Comparison, Terms, compare
from actserve_evaluation.tasks import Variant
from actserve_policy.errors import ActserveError, Incompatible, Unreachable
from actserve_policy.interface import Policy
from actserve_policy.local import LocalPolicy
from actserve_policy.store import Store
from actserve_policy.store.releases import Release

if TYPE_CHECKING:
    from actserve_evaluation.traffic.verdict import TrafficComparison

Evidence: TypeAlias = "Comparison | TrafficComparison"

_PREDECESSORS = 3

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Promotion:
    live: bool
    """Whether the version is live now."""
    comparison: "Evidence | None" = None
    release: Release | None = None
    """The new entry in the store's log. There is none if the version was refused, or was live already."""


def promote(
    store: Store,
    name: str,
    version: int,
    judge: Callable[[LocalPolicy, LocalPolicy], Evidence] | None = None,
    *,
    force: bool = False,
    reason: str | None = None,
) -> Promotion:
    """Makes a version live if `judge(candidate, live)` passes it, or if nothing is live. By default they play.

    Raises `Incompatible` if it would break the live version's callers. `force` overrides both, which is recorded.
    """
    candidate = store.open(name, version)
    digest = candidate.digest
    current = store.current(name)
    if current and current.live == version and current.live_digest in (None, digest):
        store.notify(name)
        return Promotion(live=True)
    evidence: dict[str, Any] = {"forced": force} | ({"reason": reason} if reason else {})
    comparison = None
    try:
        if current:
            live = store.open(name, current.live, current.live_digest)  # never a fallback, which may be worse
            if not force:
                store.check_compatible(candidate, current)
            comparison = judge(candidate, live) if judge else _play(store, candidate, live)
            evidence["comparison"] = asdict(comparison)
    except (Unreachable, Incompatible):
        raise
    except ActserveError as error:
        if not force:
            refusal = f"{name}@{version} needs a comparison with the live version, or `force=True`"
            raise type(error)(f"{refusal}: {error}") from error
        logger.warning("no comparison with the live version: %s", error)
        evidence["error"] = str(error)
    if comparison and not (comparison.passed or force):
        return Promotion(False, comparison)

    def check_baseline(now: Release | None) -> None:
        """Evidence against one version says nothing about another."""
        same = now and current and now.live == current.live and current.live_digest in (None, now.live_digest)
        if now and not (same or force):
            raise ActserveError(f"{name}@{now.live} went live meanwhile, so {name}@{version} was not promoted")

    release = store.promote(name, version, evidence, force=force, digest=digest, precondition=check_baseline)
    return Promotion(True, comparison, release)


def predecessors_of(store: Store, policy: Policy) -> Iterator[Policy]:
    """The last few versions that were live before it, and that the store still has. None if it has not been live."""
    name = policy.info.name
    lineage = list(dict.fromkeys(release.live for _, release in store.releases(name).lineage()))
    earlier = lineage[lineage.index(policy.info.version) + 1 :] if policy.info.version in lineage else []
    kept = set(store.versions(name))
    for version in [version for version in earlier if version in kept][:_PREDECESSORS]:
        yield store.load(name, version)


def _play(store: Store, candidate: Policy, live: Policy) -> Comparison:
    terms = Terms(Variant(find_policy=store.load))
    return compare(candidate, live, terms, predecessors=predecessors_of(store, live))
