"""Turns snapshots of the store into loaded versions, and says which one answers a call."""

import logging
import threading
import time
from dataclasses import replace
from typing import NamedTuple

from actserve_policy.errors import ActserveError, BrokenBundle, InvalidInput, NotFound, Unreachable, brief, listed
from actserve_policy.store import NAME, Store
from actserve_policy.store.releases import Canary, Release
from actserve_policy.store.snapshot import PolicyState, Snapshot
from actserve_policy.store.store import nothing_live
from actserve_server.core.served import Served
from actserve_server.core.versions import RETRY_SECONDS, LoadedVersions
from actserve_server.metrics.counters import Counters, Series
from actserve_server.settings import Settings

_FALLBACKS = 32  # releases to look back through, for a version that loads
_UNREACHABLE = "{} is not in this server's memory, and its store cannot be read just now"

logger = logging.getLogger(__name__)


class InForce(NamedTuple):
    """The release that a worker follows, as the decision log has it. What does not apply is 0."""

    release: int = 0
    live_version: int = 0
    canary_version: int = 0
    canary_percent: float = 0


class Route(NamedTuple):
    """The released versions of one name."""

    live: Served
    canary: Served | None
    share: Canary | None
    in_force: InForce

    def side_of(self, name: str, key: str) -> Served:
        return self.canary if key and self.canary and self.share and self.share.takes(name, key) else self.live


class Registry:
    """`fetch` and `refresh` read the store, so they are not for the event loop. The rest answers from memory."""

    def __init__(self, store: Store, settings: Settings, threads: int, counters: Counters) -> None:
        self.store, self.versions = store, LoadedVersions(store, settings, threads, counters)
        self.routes: dict[str, Route] = {}
        """Replaced whole, never changed."""
        self._snapshot = Snapshot()
        self._states: dict[str, PolicyState] = {}
        """The snapshot's, or newer ones that a call has had read. Deleted names stay, with no versions."""
        self._unpolled: set[str] = set()
        """Names that a call has found, and no poll yet. No snapshot would tell of their deletion."""
        self._failures: dict[str, ActserveError] = {}
        """By name, why its newest release is not what answers."""
        self._retried_at = time.monotonic()
        self._following = threading.Lock()
        self._gauges: dict[Series, float] = {Series("store_unreachable"): 0}

    def resolve(self, name: str, version: int, key: str) -> Served | None:
        """The version for a call, or None if that takes a look at the store."""
        route = self.routes.get(name)
        if version:
            return route.live if route and route.live.version == version else self.versions.cached(name, version)
        return route.side_of(name, key) if route else None

    def stored_versions(self, name: str) -> tuple[int, ...]:
        return state.versions if (state := self._states.get(name)) else ()

    def gauges(self) -> dict[Series, float]:
        return self._gauges | {Series("loaded_versions"): len(self.versions)}

    def fetch(self, name: str, version: int, key: str) -> Served:
        """As `resolve`, for a pinned version that is not in memory, or one that was published since the last poll."""
        if not name:
            raise InvalidInput(f"policy is missing; this server has {listed(sorted(self.routes))}")
        if not NAME.fullmatch(name):
            raise self._no_policy(brief(name))
        try:
            return self.resolve(name, version, key) or self._fetch(name, version, key)
        except Unreachable:  # its message names the store, which is no business of a caller's
            raise Unreachable(_UNREACHABLE.format(f"{name}@{version}" if version else name)) from None

    def refresh(self, snapshot: Snapshot) -> None:
        """To be called after every poll, even with the same snapshot: failed loads are tried again here."""
        last, self._snapshot = self._snapshot, snapshot
        updates = {} if snapshot.problem else {name: self._states[name] for name in self._due_again()}
        if snapshot is not last:
            names = snapshot.policies.keys() | last.policies.keys()
            updates |= {
                name: new or PolicyState()
                for name in names
                if (new := snapshot.policies.get(name)) != last.policies.get(name)
            }
        self._unpolled -= {name for name in list(self._unpolled) if name in snapshot.policies}
        for name in [] if snapshot.problem else list(self._unpolled):
            updates[name] = PolicyState.read(self.store, name)
        if updates or snapshot is not last:
            self._follow(updates)

    def _due_again(self) -> list[str]:
        """The names whose loads failed. Looking at a broken bundle in a bucket costs requests, so that is done less."""
        failures = self._failures.copy()
        if self.store.blobs.remote and time.monotonic() < self._retried_at + RETRY_SECONDS:
            return [name for name, failure in failures.items() if not isinstance(failure, BrokenBundle)]
        self._retried_at = time.monotonic()
        return list(failures)

    def _fetch(self, name: str, version: int, key: str) -> Served:
        if self._snapshot.problem:
            raise Unreachable(self._snapshot.problem)
        if version not in self.stored_versions(name):
            if not self.store.versions(name):
                raise self._no_policy(f'"{name}"')
            self._unpolled.add(name)
            self._follow({name: PolicyState.read(self.store, name)})
        state = self._states.get(name, PolicyState())
        if version:
            if version not in state.versions:
                raise NotFound(f"{name} has no version {version}; it has {listed(state.versions[::-1])}")
            served = self.versions.load(name, version)
            self.versions.trim()
            return served
        if answering := self.resolve(name, 0, key):
            return answering
        if failure := self._failures.get(name):
            raise type(failure)(f"no released version of {name} loads: {failure}")
        raise BrokenBundle(state.problem) if state.problem else nothing_live(name, list(state.versions))

    def _no_policy(self, shown: str) -> NotFound:
        return NotFound(f"no policy {shown}; this server has {listed(sorted(self.routes))}")

    def _follow(self, updates: dict[str, PolicyState]) -> None:
        with self._following:
            changed = {name for name, state in sorted(updates.items()) if self._follow_name(name, state)}
            released = {(name, served.version) for name, route in self.routes.items() for served in route[:2] if served}
            self.versions.release(released)
            self.versions.drop_outdated({name: self.stored_versions(name) for name in changed})
            self._gauges = self._measure()

    def _follow_name(self, name: str, state: PolicyState) -> bool:
        """Whether its state has changed."""
        seen, route = self._states.get(name, PolicyState()), self.routes.get(name)
        self._failures.pop(name, None)
        if state.deleted or state.is_namesake_of(seen):
            self.versions.forget(name)
            route = None
        if state.deleted:
            self._states[name] = replace(seen, versions=(), problem="")
            self._unpolled.discard(name)
        else:
            state = self._states[name] = state.after(seen)
            if state.release:
                route = self._route(name, state.number, state.release) or route
        if route != self.routes.get(name):
            routes = self.routes.copy()
            if route:
                routes[name] = route
                share = route.share and {"canary": route.share.version, "percent": route.share.percent}
                logger.info("serving a policy", extra={"policy": name, "live": route.live.version} | (share or {}))
            else:
                del routes[name]
                logger.warning("a policy has left the store", extra={"policy": name})
            self.routes = routes
        return state != seen

    def _route(self, name: str, number: int, release: Release) -> Route | None:
        """The live version or, if that is broken, the nearest one that was live before it."""

        def load(version: int, digest: str | None) -> Served | None:
            try:
                return self.versions.load(name, version, digest)
            except BrokenBundle as error:
                self._failures.setdefault(name, error)
                return None

        live = canary = None
        try:
            for _, earlier in self.store.fallbacks(name, (number, release), most=_FALLBACKS):
                if live := load(earlier.live, earlier.live_digest):
                    break
            canary = load(release.canary.version, release.canary_digest) if live and release.canary else None
        except ActserveError as error:  # an unreadable store says nothing against the version, so there is no fallback
            self._failures.setdefault(name, error)
        if live is None:
            return None
        share = release.canary if canary else None
        in_force = InForce(number, live.version, share.version if share else 0, share.percent if share else 0)
        return Route(live, canary, share, in_force)

    def _measure(self) -> dict[Series, float]:
        gauges: dict[Series, float] = {Series("store_unreachable"): bool(self._snapshot.problem)}
        for name, route in self.routes.items():
            for role, served in (("live", route.live), ("canary", route.canary)):
                if served:
                    gauges[Series("serving_workers", name, str(served.version), (role,))] = 1
        stale = {name for name, state in self._snapshot.policies.items() if state.problem} | self._failures.keys()
        return gauges | {Series("stale_workers", name): 1 for name in stale}
