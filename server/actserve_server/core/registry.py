"""Turns snapshots of the store into loaded versions, and the routes to them."""

import logging
import threading
import time
from dataclasses import replace

from actserve_policy.errors import ActserveError, BrokenBundle, InvalidInput, NotFound, Unreachable, brief, listed
from actserve_policy.store import NAME, Store
from actserve_policy.store.releases import Release
from actserve_policy.store.snapshot import PolicyState, Snapshot
from actserve_policy.store.store import nothing_live
from actserve_server.core.routes import Released
from actserve_server.core.served import Served
from actserve_server.core.versions import RETRY_SECONDS, LoadedVersions
from actserve_server.metrics.counters import Counters, Series
from actserve_server.settings import Settings

_FALLBACKS = 32  # releases to look back through, for a version that loads
_UNREACHABLE = "{} is not in this server's memory, and its store cannot be read just now"

logger = logging.getLogger(__name__)


class Registry:
    """`fetch` and `refresh` read the store, so they are not for the event loop. The rest answers from memory."""

    def __init__(self, store: Store, settings: Settings, threads: int, counters: Counters) -> None:
        self.store = store
        self.versions = LoadedVersions(store, settings, threads, counters)
        self.released: dict[str, Released] = {}
        """By name. Other threads read it with no lock, so it is replaced and never changed."""
        self._snapshot = Snapshot()
        self._states: dict[str, PolicyState] = {}
        """From the snapshot, or newer if `fetch` has read them since. Deleted names stay, with no versions."""
        self._unpolled: set[str] = set()
        """Names that `fetch` has found but no snapshot has yet. Only reading them again shows their deletion."""
        self._failures: dict[str, ActserveError] = {}
        """By name, why its newest release is not being served."""
        self._retried_at = time.monotonic()
        self._following = threading.Lock()
        self._gauges: dict[Series, float] = {Series("store_unreachable"): 0}

    def loaded(self, name: str, version: int = 0) -> Served | None:
        """That version, or by default the live one. None if it is not in memory."""
        released = self.released.get(name)
        if released and version in (0, released.live.served.version):
            return released.live.served
        return self.versions.cached(name, version)

    def stored_versions(self, name: str) -> tuple[int, ...]:
        return state.versions if (state := self._states.get(name)) else ()

    def gauges(self) -> dict[Series, float]:
        return self._gauges | {Series("loaded_versions"): len(self.versions)}

    def fetch(self, name: str, version: int = 0) -> Served:
        """As `loaded`, but reads the store for a version that is not in memory, or is newer than the last poll."""
        if not name:
            raise InvalidInput(f"policy is missing; this server has {listed(sorted(self.released))}")
        if not NAME.fullmatch(name):
            raise self._no_policy(brief(name))
        try:
            return self.loaded(name, version) or self._fetch(name, version)
        except Unreachable:  # its message has the store's location, which callers must not see
            raise Unreachable(_UNREACHABLE.format(f"{name}@{version}" if version else name)) from None

    def refresh(self, snapshot: Snapshot) -> None:
        """To be called after every poll, even with the same snapshot: failed loads are tried again here."""
        last = self._snapshot
        self._snapshot = snapshot
        updates = {} if snapshot.problem else {name: self._states[name] for name in self._due_again()}
        if snapshot is not last:
            for name in snapshot.policies.keys() | last.policies.keys():
                state = snapshot.policies.get(name)
                if state != last.policies.get(name):
                    updates[name] = state or PolicyState()
        self._unpolled -= {name for name in list(self._unpolled) if name in snapshot.policies}
        if not snapshot.problem:
            for name in list(self._unpolled):
                updates[name] = PolicyState.read(self.store, name)
        if updates or snapshot is not last:
            self._follow(updates)

    def _due_again(self) -> list[str]:
        """The names whose loads failed. Requests to a bucket cost money, so a broken bundle there is retried less."""
        failures = self._failures.copy()
        if self.store.blobs.remote and time.monotonic() < self._retried_at + RETRY_SECONDS:
            return [name for name, failure in failures.items() if not isinstance(failure, BrokenBundle)]
        self._retried_at = time.monotonic()
        return list(failures)

    def _fetch(self, name: str, version: int) -> Served:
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
        if live := self.loaded(name):
            return live
        if failure := self._failures.get(name):
            raise type(failure)(f"no released version of {name} loads: {failure}")
        raise BrokenBundle(state.problem) if state.problem else nothing_live(name, list(state.versions))

    def _no_policy(self, shown: str) -> NotFound:
        return NotFound(f"no policy {shown}; this server has {listed(sorted(self.released))}")

    def _follow(self, updates: dict[str, PolicyState]) -> None:
        with self._following:
            changed = {name for name, state in sorted(updates.items()) if self._follow_name(name, state)}
            self.versions.set_released(
                {(name, version) for name, released in self.released.items() for version in released.versions.values()}
            )
            self.versions.drop_outdated({name: self.stored_versions(name) for name in changed})
            self._gauges = self._measure()

    def _follow_name(self, name: str, state: PolicyState) -> bool:
        """Serves what the state says, as far as that loads. True if the state has changed."""
        seen = self._states.get(name, PolicyState())
        released = self.released.get(name)
        self._failures.pop(name, None)
        if state.deleted or state.is_namesake_of(seen):
            self.versions.forget(name)
            released = None
        if state.deleted:
            self._states[name] = replace(seen, versions=(), problem="")
            self._unpolled.discard(name)
        else:
            state = state.after(seen)
            self._states[name] = state
            if state.release:
                released = self._load_release(name, state.number, state.release) or released
        if released != self.released.get(name):
            self._switch(name, released)
        return state != seen

    def _switch(self, name: str, released: Released | None) -> None:
        if released:
            share = {"percent": released.trial.canary.percent} if released.trial else {}
            logger.info("serving a policy", extra={"policy": name, **released.versions, **share})
            self.released = self.released | {name: released}
        else:
            logger.warning("a policy has left the store", extra={"policy": name})
            self.released = {other: routes for other, routes in self.released.items() if other != name}

    def _load_release(self, name: str, number: int, release: Release) -> Released | None:
        """If the live version is broken, the nearest one that was live before it takes its place."""

        def load(version: int, digest: str | None) -> Served | None:
            try:
                return self.versions.load(name, version, digest)
            except BrokenBundle as error:
                self._failures.setdefault(name, error)
                return None

        live = None
        try:
            for _, earlier in self.store.fallbacks(name, (number, release), most=_FALLBACKS):
                if live := load(earlier.live, earlier.live_digest):
                    break
            if live and release.canary and (candidate := load(release.canary.version, release.canary_digest)):
                return Released.with_canary(number, live, candidate, release.canary)
        except ActserveError as error:  # the store is unreadable: the version may be fine, so do not fall back
            self._failures.setdefault(name, error)
        return Released.alone(number, live) if live else None

    def _measure(self) -> dict[Series, float]:
        gauges: dict[Series, float] = {Series("store_unreachable"): bool(self._snapshot.problem)}
        for name, released in self.released.items():
            for role, version in released.versions.items():
                gauges[Series("serving_workers", name, str(version), (role,))] = 1
        stale = {name for name, state in self._snapshot.policies.items() if state.problem} | self._failures.keys()
        return gauges | {Series("stale_workers", name): 1 for name in stale}
