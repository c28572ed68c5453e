"""A cache of the versions that have been loaded from the store, and of the loads that failed."""

import contextlib
import logging
import threading
import time
from collections import OrderedDict
from typing import NamedTuple, TypeAlias

from actserve_policy.errors import ActserveError, BrokenBundle, Unreachable
from actserve_policy.store import Store
from actserve_server.core.served import Served
from actserve_server.metrics.counters import Counters, Series
from actserve_server.settings import MIB, Settings

RETRY_SECONDS = 30.0
"""A failure whose files look unchanged is tried again after this, as its cause may have been a lack of memory."""
_KEPT_FAILURES = 256

Key: TypeAlias = tuple[str, int]
"""A policy's name and a version."""

logger = logging.getLogger(__name__)


class _FailedLoad(NamedTuple):
    problem: str
    digest: str | None
    """The one that was asked for."""
    stamp: dict[str, str]
    """How the files looked just before they were read."""
    time: float


class LoadedVersions:
    """Any thread may ask. `load` and `drop_outdated` block, so they are not for the event loop."""

    def __init__(self, store: Store, settings: Settings, threads: int, counters: Counters) -> None:
        self._store = store
        self._settings = settings
        self._threads = threads
        self._counters = counters
        self._loaded: OrderedDict[Key, Served] = OrderedDict()
        self._failed: OrderedDict[Key, _FailedLoad] = OrderedDict()
        self._released: set[Key] = set()
        self._retired: set[Key] = set()
        """Those that a release has replaced, and that no call has pinned since."""
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._loaded)

    def cached(self, name: str, version: int) -> Served | None:
        with self._lock:
            if (name, version) not in self._loaded:
                return None
            self._retired.discard((name, version))
            self._loaded.move_to_end((name, version))
            return self._loaded[name, version]

    def load(self, name: str, version: int, digest: str | None = None) -> Served:
        """Raises `BrokenBundle` or `Unreachable`. A loaded version keeps answering if its files are damaged."""
        key = name, version
        with self._lock:
            loaded = self._loaded.get(key)
            failed = self._failed.get(key)
        if loaded and digest in (None, loaded.policy.digest):
            return loaded
        stamp = self._store.bundles(name).stamp(version)
        started = time.monotonic()
        if (
            failed
            and digest in (None, failed.digest)
            and stamp == failed.stamp
            and started < failed.time + RETRY_SECONDS
        ):
            raise BrokenBundle(failed.problem)
        fields: dict[str, object] = {"policy": name, "version": version}
        try:
            policy = self._store.open(name, version, digest, threads=self._threads)
            max_bytes = self._settings.max_message_mib * MIB
            served = Served(policy, self._counters, max_rows=self._settings.max_batch_rows, max_bytes=max_bytes)
        except Unreachable:
            raise
        except Exception as error:  # whatever is in a bundle, the other versions must keep answering
            problem = str(error) if isinstance(error, ActserveError) else f"{name}@{version}: {error!r}"
            logger.error("a version does not load", extra=fields | {"problem": problem})
            self._counters.add(Series("loads", name, str(version), ("failed",)))
            self._counters.add(Series("load_failures"))
            with self._lock:
                self._failed[key] = _FailedLoad(problem=problem, digest=digest, stamp=stamp, time=started)
                if len(self._failed) > _KEPT_FAILURES:
                    self._failed.popitem(last=False)
            raise BrokenBundle(problem) from None
        logger.info("loaded a version", extra=fields | {"seconds": round(time.monotonic() - started, 3)})
        self._counters.add(Series("loads", name, str(version), ("ok",)))
        self._counters.start_at_zero(name, str(version), keeps_log=bool(self._settings.decisions))
        with self._lock:
            self._failed.pop(key, None)
            self._loaded[key] = served
        return served

    def set_released(self, released: set[Key]) -> None:
        """Takes all live versions and canaries.

        A replaced version stays loaded until its name's next release. If a call pins it meanwhile, it joins the cache.
        """
        with self._lock:
            replaced = self._released - released
            names = {name for name, _ in replaced}
            for name, version in self._retired - released:
                if name in names:
                    self._loaded.pop((name, version), None)
            self._released = released
            self._retired = ((self._retired | replaced) & self._loaded.keys()) - released
        self.trim()

    def trim(self) -> None:
        """Drops the least recently used versions. The released ones do not count."""
        with self._lock:
            spare = [key for key in self._loaded if key not in self._released]
            for key in spare[: max(0, len(spare) - self._settings.cached_versions)]:
                del self._loaded[key]

    def forget(self, name: str) -> None:
        """For a name that was deleted, or made again."""
        with self._lock:
            for key in [(other, version) for other, version in self._loaded if other == name]:
                del self._loaded[key]

    def drop_outdated(self, stored: dict[str, tuple[int, ...]]) -> None:
        """Forgets these names' unreleased versions that were deleted or replaced, so that no pin gets another model."""
        with self._lock:
            spare = {key: loaded for key, loaded in self._loaded.items() if key not in self._released}
        for (name, version), loaded in spare.items():
            if name not in stored:
                continue
            with contextlib.suppress(Unreachable):
                if version not in stored[name] or self._store.bundles(name).digest(version) != loaded.policy.digest:
                    with self._lock:
                        self._loaded.pop((name, version), None)
