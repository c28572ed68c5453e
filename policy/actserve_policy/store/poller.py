"""Polls a store for a server, at a cost that does not grow with the store.

Writers leave a notice of each change. A change without one, such as a copy made by hand, is found by reading a few
names in rotation. A folder is read at each poll, and a bucket once a minute or when its `Lookout` sees a change.
"""

import copy
import logging
from collections import deque
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

from actserve_policy.errors import ActserveError, Unreachable
from actserve_policy.store import changes, releases
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.bucket import PAGE
from actserve_policy.store.changes import Changes
from actserve_policy.store.lookout import Lookout
from actserve_policy.store.names import names_among
from actserve_policy.store.snapshot import PolicyState, Snapshot
from actserve_policy.store.store import Store

# The budget of one turn of the rotation, in listed entries. In a folder, a name costs its entries plus a fixed amount.
# In a bucket, each page of a listing costs a whole turn.
_ENTRIES_PER_TURN = 200
_ENTRIES_PER_NAME = 20
_POLLS_PER_LISTING = 8
_REQUESTS_AT_ONCE = 16

logger = logging.getLogger(__name__)


class Poller:
    def __init__(self, store: Store, polls_per_turn: int = 60) -> None:
        """In a bucket, the rotation takes a turn every `polls_per_turn` polls. In a folder, it does at each poll."""
        self._store = store
        self._blobs = store.blobs
        self._lookout = Lookout(store) if self._blobs.remote else None
        self._polls_per_turn = polls_per_turn if self._blobs.remote else 1
        self.interval = 1.0 if self._blobs.remote else 0.25
        """Seconds to leave between polls."""
        self._snapshot = Snapshot()
        self._seen: dict[str, PolicyState] = {}
        """It keeps deleted names, so that one which is restored file by file does not serve an older release."""
        self._stamps: dict[str, list[dict[str, str]]] = {}
        self._names: set[str] = set()
        self._changes = Changes({}, [])
        self._rotation: deque[str] = deque()
        self._polls = 0
        self._budget = 0
        self._had_changes = False

    def poll(self) -> Snapshot:
        """The same object for as long as nothing changes. It never raises, but may block while the store hangs."""
        last = self._snapshot
        try:
            updates = self._read()
            problem = ""
        except ActserveError as error:
            updates = {}
            problem = last.problem or str(error)  # the first wording stays, so it is logged once
            self._stamps.clear()
        if problem != last.problem:
            if problem:
                logger.error("the store cannot be read", extra={"problem": problem})
            else:
                logger.info("the store can be read again")
        if updates or problem != last.problem:
            policies = {name: state for name, state in {**last.policies, **updates}.items() if not state.deleted}
            self._snapshot = Snapshot(policies, problem)
        return self._snapshot

    def _read(self) -> dict[str, PolicyState]:
        """The states that have changed."""
        turn = self._polls % self._polls_per_turn == 0 or bool(self._snapshot.problem)
        self._polls += 1
        due: set[str] = set()
        if self._lookout and not turn:
            rung, due = self._lookout.look(self._changes.next_bell, self._snapshot)
            if not rung and not due:
                return {}
        latest = Changes.read(self._blobs)
        known = self._changes.notices
        due |= {name for notice, name in latest.notices.items() if notice not in known}
        missed = len(latest.notices) >= changes.KEPT and not latest.notices.keys() & known.keys()
        everything = missed or bool(self._snapshot.problem)
        listing = self._blobs.remote or not self._rotation or self._polls % _POLLS_PER_LISTING == 0
        if everything or (turn and listing):
            names = self._list_names()
            due |= names | self._names if everything else names ^ self._names
        else:
            names = self._names
        self._rotation = self._rotation or deque(sorted(names))
        states = self._read_names(due | self._next_in_rotation() if turn else due)
        if doubtful := [name for name, state in states.items() if self._may_be_outage(name, state)]:
            self._list_names()  # raises in an outage; if that has just ended, the names are back
            self._stamps = {name: stamps for name, stamps in self._stamps.items() if name not in doubtful}
            states |= self._read_names(doubtful)
        self._names = names | {name for name, state in states.items() if not state.deleted}
        self._changes = latest
        states = {name: self._followed(name, state) for name, state in states.items()}
        return {name: state for name, state in states.items() if state != self._last(name)}

    def _last(self, name: str) -> PolicyState:
        return self._snapshot.policies.get(name) or PolicyState()

    def _may_be_outage(self, name: str, state: PolicyState) -> bool:
        """Whether a policy has just vanished or become unreadable. An outage of the whole store looks the same."""
        last = self._last(name)
        return not last.deleted and (state.deleted or bool(state.problem and not last.problem))

    def _list_names(self) -> set[str]:
        entries = self._blobs.list("")
        names = set(names_among(entries))
        # Deleting policies leaves the notices. If those have gone too, the store is probably not mounted.
        if self._had_changes and changes.FOLDER not in entries and not names >= self._snapshot.policies.keys():
            raise Unreachable(f"{self._blobs.location} has lost its {changes.FOLDER}, so it may not be mounted")
        self._had_changes = changes.FOLDER in entries
        return names

    def _next_in_rotation(self) -> set[str]:
        names = set()
        self._budget = min(self._budget, 0) + _ENTRIES_PER_TURN
        while self._rotation and self._budget > 0:
            names.add(name := self._rotation.popleft())
            entries = sum(map(len, self._stamps.get(name, ())))
            pages = 1 + entries // PAGE
            self._budget -= _ENTRIES_PER_TURN * pages if self._blobs.remote else _ENTRIES_PER_NAME + entries
        return names

    def _read_names(self, names: Collection[str]) -> dict[str, PolicyState]:
        if self._blobs.remote and len(names) > 1:
            with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                states = list(pool.map(self._read_name, names))
        else:
            states = list(map(self._read_name, names))
        return dict(zip(names, states, strict=True))

    def _read_name(self, name: str) -> PolicyState:
        """Opens no file while the name's listings look as they did."""
        folders = f"{name}/", f"{name}/{releases.FOLDER}"
        try:
            stamps = [self._blobs.list(folder, stamped=True) for folder in folders]
        except ActserveError as error:
            return PolicyState(problem=str(error))
        last = self._last(name)
        if not last.problem and stamps == self._stamps.get(name):
            return last
        self._stamps[name] = stamps
        listed = copy.copy(self._store)
        listed.blobs = cast("Blobs", _AlreadyListed(self._blobs, dict(zip(folders, stamps, strict=True))))
        try:
            return PolicyState.read(listed, name)
        except Exception as error:  # whatever is in one policy's files, the others must still be followed
            return PolicyState(problem=f"the files of {name} cannot be read: {error!r}")

    def _followed(self, name: str, state: PolicyState) -> PolicyState:
        if not state.deleted:
            state = state.after(self._seen.get(name))
            self._seen[name] = state
        if state.problem and not self._last(name).problem:
            logger.error("a policy's newest release is unknown", extra={"policy": name, "problem": state.problem})
        return state


class _AlreadyListed:
    """Blobs that do not list these folders again, which after thousands of releases takes many requests."""

    def __init__(self, blobs: Blobs, listings: dict[str, dict[str, str]]) -> None:
        self._blobs = blobs
        self._listings = listings

    def list(self, folder: str, *, stamped: bool = False) -> dict[str, str]:
        return self._listings[folder] if folder in self._listings else self._blobs.list(folder, stamped=stamped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._blobs, name)
