"""When a follower releases a version, and how: live at once, or on trial for the gate to judge."""

import secrets
import time
from collections import deque
from typing import Protocol

import numpy as np

from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.signature import Signature
from actserve_policy.spaces import Array
from actserve_policy.store.releases import Release
from actserve_policy.store.store import nothing_live
from actserve_trainer.following.followed_policy import EVIDENCE, PLACE, FollowedPolicy
from actserve_trainer.following.state import FORMAT
from actserve_trainer.traffic.outcome import Overruled

_FIRST_TRIAL_STEPS = 100
_OUTGROWN = 4
"""A follower replaces its own canary once it has learnt from this many times as many steps. Early trials, whose
versions know little, are thus short, and each later one has longer to reach a verdict."""
_REMEMBERED_RELEASES = 100_000


class Releaser(Protocol):
    current: Release | None
    """As of the last `refresh` or `release`."""

    def refresh(self) -> None:
        """Reads what others have released. May raise `Overruled`."""

    def wants_version(self, steps: int, newest_played: int | None, max_lag: int) -> bool:
        """`newest_played` is the newest version that episodes have come from, or None if they come a window late."""

    def release(self, version: int, reason: str) -> None: ...

    def oldest_fresh(self, times: Array, max_lag: int) -> Array:
        """The oldest version whose decisions at each of these times are worth learning from."""

    def released(self) -> set[int]:
        """The versions that the store's releases need now."""


class Ungated:
    """Makes each version live, for as long as nobody else releases anything."""

    def __init__(self, followed: FollowedPolicy) -> None:
        self._followed = followed
        self._writer = secrets.token_hex(8)
        self.current = followed.store.current(followed.name)
        if _writer_of(self.current) is None and (self.current or followed.has_others()):
            name = followed.name
            raise InvalidInput(
                f"{name} has a version or a release that following did not make, and following with no gate would"
                " undo it. Pass `canary=10` to put new versions on trial, for `actserve watch` to judge. Or choose a"
                f" new `name=`, and go on from this one with `start_from={name}`"
            )
        self._releases: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED_RELEASES)
        """The time and the version of each release that this process made."""

    def refresh(self) -> None:
        self._check(self._followed.store.current(self._followed.name))

    def wants_version(self, steps: int, newest_played: int | None, max_lag: int) -> bool:
        """Releases must not outrun the callers, or their episodes would all be too old."""
        ahead = 2 if max_lag > 1 else 1
        return newest_played is None or len(self._releases) < ahead or newest_played >= self._releases[-ahead][1]

    def release(self, version: int, reason: str) -> None:
        evidence = {"reason": reason, EVIDENCE: {"format": FORMAT, "writer": self._writer}}
        force = _asks_for_masks_only(self._followed, self.current, version)
        store = self._followed.store
        self.current = store.promote(self._followed.name, version, evidence, force=force, precondition=self._check)
        self._releases.append((time.time_ns() // 1000, version))

    def oldest_fresh(self, times: Array, max_lag: int) -> Array:
        """Goes by the version that was live at each decision, so that a reward window or a backlog ages nothing."""
        made, versions = np.array([(0, 0), *self._releases]).T
        oldest: Array = versions[np.maximum(np.searchsorted(made, times, "right") - 1 - max_lag, 0)]
        return oldest

    def released(self) -> set[int]:
        current = self._followed.store.current(self._followed.name)
        return set(current.versions) if current else set()

    def _check(self, current: Release | None) -> None:
        if current == self.current:
            return
        if _writer_of(current) != self._writer:
            name = self._followed.name
            what = f"a {current.change} left {name}@{current.live} live" if current else "its releases are gone"
            raise Overruled(
                f"following has stopped, since somebody else has changed {name}: {what}."
                " To go on without undoing that, pass `canary=10`"
            )
        self.current = current  # our own release, whose reply was lost


class TrialTaken(ActserveError):
    """Somebody else started a trial first."""


class Trials:
    """Puts a version on trial whenever none is, or its own canary is outgrown.

    It makes a version live only to give a new name something to serve.
    """

    def __init__(self, followed: FollowedPolicy, percent: float) -> None:
        if not 0 < percent < 100:
            raise InvalidInput(f"`canary=` is {percent:g}, but a percentage above 0 and below 100 is needed")
        self._followed = followed
        self._percent = percent
        self.current = followed.store.current(followed.name)
        if self.current is None and followed.has_others():
            raise nothing_live(followed.name, followed.store.versions(followed.name))
        self._lineage: dict[int, tuple[int, int | None]] = {}
        """The live version of each release that was read, and the release that a rollback of it returns to."""

    def refresh(self) -> None:
        self.current = self._followed.store.current(self._followed.name)

    def wants_version(self, steps: int, newest_played: int | None, max_lag: int) -> bool:
        if self.current is None or steps < _FIRST_TRIAL_STEPS:
            return False
        return _may_start_trial(self.current, steps)

    def release(self, version: int, reason: str) -> None:
        store = self._followed.store
        name = self._followed.name
        steps = store.manifest(name, version).settings[PLACE]["steps"]

        def check_still_free(current: Release | None) -> None:
            if current and current.canary and current != self.current:
                raise TrialTaken

        try:
            if self.current is None:
                store.release_if_first(name, version)
            elif _may_start_trial(self.current, steps):
                evidence = {"reason": reason, EVIDENCE: {"steps": steps}}
                force = _asks_for_masks_only(self._followed, self.current, version)
                store.canary(name, version, self._percent, evidence, force=force, precondition=check_still_free)
        except TrialTaken:
            pass
        self.refresh()

    def oldest_fresh(self, times: Array, max_lag: int) -> Array:
        """No version is too old: the live one's traffic may be all there is."""
        return np.zeros(len(times), int)

    def released(self) -> set[int]:
        """The released versions, and every version that rollbacks could return to."""
        log = self._followed.store.releases(self._followed.name)
        number, current = log.current()
        needed = set(current.versions) if current else set()
        previous = current.previous if current else None
        while previous is not None and previous < number:
            number = previous
            if number not in self._lineage:
                release = log.read(number)
                self._lineage[number] = release.live, release.previous
            live, previous = self._lineage[number]
            needed.add(live)
        return needed


def _may_start_trial(current: Release, steps: int) -> bool:
    """A trial that somebody else has started, or whose share they have changed, is never replaced."""
    match current.evidence.get(EVIDENCE):
        case {"steps": int(canary_steps)} if current.canary:
            return steps >= _OUTGROWN * canary_steps
    return current.canary is None


def _writer_of(release: Release | None) -> str | None:
    match release and release.evidence.get(EVIDENCE):
        case {"writer": str(writer)}:
            return writer
    return None


def _asks_for_masks_only(followed: FollowedPolicy, current: Release | None, version: int) -> bool:
    """Whether its only incompatibility is needing masks.

    That is safe: it needs them only if every caller sends them.
    """
    if current is None:
        return False
    live, new = (Signature.of(followed.store.manifest(followed.name, v)) for v in (current.live, version))
    return new.needs_mask and not live.needs_mask and len(live.broken_by(new)) == 1
