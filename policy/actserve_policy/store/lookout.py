"""Tells whether a bucket has changed with two HEAD requests: for the next bell, and for one policy's next release."""

from collections import deque

from actserve_policy.errors import NotFound
from actserve_policy.store.blobs import open_blobs
from actserve_policy.store.changes import bell_key
from actserve_policy.store.retrying import hedged
from actserve_policy.store.snapshot import Snapshot
from actserve_policy.store.store import Store

_RETRY_SECONDS = 3
_SILENT_SECONDS = 1
_LOOKS_PER_RETRY = 10


class Lookout:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._blobs = open_blobs(store.blobs.location, _RETRY_SECONDS)
        self._rotation: deque[str] = deque()
        self._looks = 0

    def look(self, bell: int, snapshot: Snapshot) -> tuple[bool, set[str]]:
        """Whether that bell has rung, and the names to read in any case.

        A killed command or another tool can write a release and ring no bell, so one name is checked at each look.
        """
        self._looks += 1
        failed = {name for name, state in snapshot.policies.items() if state.problem}
        due = failed if self._looks % _LOOKS_PER_RETRY == 0 else set()
        if self._exists(bell_key(bell)):
            return True, due
        self._rotation = self._rotation or deque(sorted(snapshot.policies))
        if self._rotation:
            name = self._rotation.popleft()
            state = snapshot.policies.get(name)
            if state and not state.problem and self._exists(self._store.releases(name).key(state.number + 1)):
                due.add(name)
        return False, due

    def _exists(self, key: str) -> bool:
        try:
            hedged(lambda: self._blobs.written(key), _SILENT_SECONDS)
        except NotFound:
            return False
        return True
