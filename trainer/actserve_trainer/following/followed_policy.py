"""A follower's own versions among those of its name."""

import contextlib
from collections.abc import Callable, Container
from typing import NamedTuple

from actserve_policy.bundle import Bundle
from actserve_policy.errors import BrokenBundle, NotFound, TooNew
from actserve_policy.store import Store
from actserve_policy.store.pruning import delete_versions
from actserve_trainer.following.state import FollowerState
from actserve_trainer.run.starting import Start
from actserve_trainer.settings.run import FOLLOW

PLACE = "follower"
"""The recorded setting that holds a `FollowerState`."""
EVIDENCE = "follow"
"""A key in the evidence of each release that a follower wrote."""
KEPT_VERSIONS = 10
_RELEASES_SEARCHED = 100


class Saved(NamedTuple):
    start: Start
    state: FollowerState


class FollowedPolicy:
    def __init__(self, store: Store, name: str) -> None:
        self.store = store
        self.name = name
        self._is_own: dict[int, bool] = {}

    def own_versions(self) -> list[int]:
        known = self._is_own
        self._is_own = {v: known[v] if v in known else self._check_own(v) for v in self.store.versions(self.name)}
        return [version for version, own in self._is_own.items() if own]

    def has_others(self) -> bool:
        """Whether the name has a version that no follower made."""
        return len(self.own_versions()) < len(self._is_own)

    def saved(self) -> Saved | None:
        """The newest version that a follower of this name has saved, with its state."""
        for version in reversed(self.own_versions()):
            if PLACE not in self.store.manifest(self.name, version).settings:
                return self._saved_in_a_release()
            if start := self._start(version):
                return Saved(start, FollowerState.stored(start.bundle.manifest.settings[PLACE], str(start)))
        return None

    def publish(self, bundle: Bundle) -> int:
        return self.store.publish(self.name, bundle, release=False)

    def prune(self, kept: Container[int], released: Callable[[], Container[int]]) -> set[int]:
        """Deletes its own versions but the newest, the `kept` and the `released`. Returns the versions left."""
        old = [version for version in self.own_versions()[:-KEPT_VERSIONS] if version not in kept]
        needed = released() if old else ()
        old = [version for version in old if version not in needed]
        deleted = delete_versions(self.store, self.name, old, released) if old else []
        return self._is_own.keys() - deleted

    def _saved_in_a_release(self) -> Saved | None:
        """Format 1 kept the state in a release's evidence. Others may have written a few releases since."""
        log = self.store.releases(self.name)
        for number in log.numbers()[::-1][:_RELEASES_SEARCHED]:
            release = log.read(number)
            fields = release.evidence.get(EVIDENCE)
            if isinstance(fields, dict) and "cursor" in fields and (start := self._start(release.live)):
                return Saved(start, FollowerState.stored(fields, f"release {number} of {self.name}"))
        return None

    def _start(self, version: int) -> Start | None:
        """None if it is damaged or gone. An earlier version will do, since the log is read again from its place."""
        try:
            return Start(self.name, version, self.store.bundle(self.name, version))
        except TooNew:
            raise
        except (BrokenBundle, NotFound):
            return None

    def _check_own(self, version: int) -> bool:
        with contextlib.suppress(BrokenBundle, NotFound):
            return bool(self.store.manifest(self.name, version).settings.get(FOLLOW))
        return False
