"""A follower's name in the store. Each release holds all that the run needs to go on, so it keeps no checkpoint."""

import contextlib
import secrets
import time
from collections.abc import Container

from pydantic import Field, ValidationError

from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Ending
from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound, TooNew, first_problem
from actserve_policy.store import Store
from actserve_policy.store.pruning import delete_versions
from actserve_policy.store.releases import Release
from actserve_trainer.traffic.learner_setup import FOLLOW
from actserve_trainer.traffic.outcome import LeftOut, Overruled
from actserve_trainer.traffic.scores import VersionScore

FORMAT = 1
_EVIDENCE = "follow"


class FollowerState(Record):
    """How far a run has come. It is in the evidence of each release."""

    format: int = FORMAT
    writer: str = ""
    """Different for each process."""
    began: int
    """In microseconds since 1970, as are the two times of the cursor."""
    cursor: tuple[int, int]
    steps: int = 0
    episodes: int = 0
    seconds: float = 0
    left_out: LeftOut = Field(default_factory=LeftOut)
    scores: dict[int, VersionScore] = Field(default_factory=dict)
    ending: Ending | None = None
    """Closes the name."""


class FollowedPolicy:
    def __init__(self, store: Store, name: str) -> None:
        """Refuses a name that a follower did not create, or no longer has to itself."""
        self._store, self.name, self._writer = store, name, secrets.token_hex(8)
        self._last, self._watched = store.current(name), time.monotonic()
        self.state = self._state_in(self._last) if self._last else None
        """Of the run that this one resumes."""
        advice = f"Choose a new `name=`, and go on from this one with `start_from={name}`"
        if self.state and self.state.ending:
            raise InvalidInput(f"a run has followed {name} to its end, so it may now be in real use. {advice}")
        if not self.state and (self._last or not all(map(self._is_own, self.versions()))):
            raise InvalidInput(
                f"{name} has a version or a release that following did not make. Following releases with no gate, so"
                f" it runs only on a name of its own. {advice}"
            )

    @property
    def live(self) -> int:
        return self._last.live if self._last else 0

    def versions(self) -> list[int]:
        return self._store.versions(self.name)

    def watch(self) -> None:
        """Raises `Overruled` within a second or so of somebody else's release."""
        if time.monotonic() > self._watched + 1:
            self._watched = time.monotonic()
            self._check(self._store.current(self.name))

    def publish(self, bundle: Bundle) -> int:
        self._check(self._store.current(self.name))
        return self._store.publish(self.name, bundle, release=False)

    def release(self, version: int, state: FollowerState, reason: str) -> None:
        evidence = {"reason": reason, _EVIDENCE: state.model_dump(mode="json") | {"writer": self._writer}}
        self._last = self._store.promote(self.name, version, evidence, precondition=self._check)

    def prune(self, kept: Container[int]) -> list[int]:
        """Deletes the follower's other versions."""
        store, name = self._store, self.name
        doomed = [version for version in self.versions() if version not in kept and self._is_own(version)]
        if not doomed:
            return []
        return delete_versions(
            store, name, doomed, lambda: current.versions if (current := store.current(name)) else ()
        )

    def _check(self, current: Release | None) -> None:
        if current == self._last:
            return
        state = current and self._state_in(current)
        if not state or state.writer != self._writer:
            what = f"a {current.change} left {self.name}@{current.live} live" if current else "its releases are gone"
            raise Overruled(f"following has stopped, since somebody else has changed {self.name}: {what}")
        self._last = current  # the store took it, though its answer was lost

    def _state_in(self, release: Release) -> FollowerState | None:
        match release.evidence.get(_EVIDENCE):
            case None:
                return None
            case {"format": int(number)} if number > FORMAT:
                raise TooNew(f"a newer actserve followed {self.name}: upgrade to go on")
            case fields:
                try:
                    return FollowerState.model_validate(fields)
                except ValidationError as error:
                    raise BrokenBundle(f"the last release of {self.name} is damaged: {first_problem(error)}") from None

    def _is_own(self, version: int) -> bool:
        with contextlib.suppress(BrokenBundle, NotFound):
            return bool(self._store.manifest(self.name, version).settings.get(FOLLOW))
        return False
