"""Which version of a policy is live: an append-only log in `NAME/releases/`, of which the last entry is in force."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from actserve_policy.description import Record, Uint32
from actserve_policy.errors import BrokenBundle, NotFound, TooNew, Unreachable
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.numbered_log import Entry, NumberedLog
from actserve_policy.store.versions import Versions

FORMAT = 1
FOLDER = "releases/"
_MARK = ".released"
"""Beside the log's folder, to tell a lost log from one that was never begun."""

logger = logging.getLogger(__name__)


class Canary(Record):
    version: Uint32
    percent: float = Field(gt=0, le=100)

    def takes(self, name: str, key: str) -> bool:
        """Whether the episode with this key goes to the canary. Raising the share only adds episodes."""
        digest = hashlib.sha256(f"{name}@{self.version}:{key}".encode()).digest()
        return int.from_bytes(digest[:8], "big") < self.percent / 100 * 2**64


class Release(Entry):
    format: int = FORMAT
    change: Literal["publish", "promote", "canary", "rollback"]
    live: Uint32
    live_digest: str | None = None
    """None in the releases of 0.1.0."""
    canary: Canary | None = None
    canary_digest: str | None = None
    previous: int | None = Field(default=None, ge=0)
    """The entry whose live version a rollback returns to. 0 is the state before the first entry."""
    evidence: dict[str, Any] = Field(default_factory=dict)

    @property
    def versions(self) -> dict[int, str | None]:
        """The digests of the live version and the canary."""
        return {self.live: self.live_digest} | ({self.canary.version: self.canary_digest} if self.canary else {})


FIRST = Release(change="publish", live=1)
"""Entry 0, for a name whose version 1 was written by 0.1.0. That made it live without a release."""


class ReleaseLog(NumberedLog[Release]):
    def __init__(self, blobs: Blobs, name: str) -> None:
        super().__init__(blobs, f"{name}/{FOLDER}", Release, FORMAT)
        self._name = name

    def read(self, number: int) -> Release:
        return super().read(number) if number else FIRST

    def written(self, number: int) -> datetime:
        """When the entry took effect in this store. In a copy of a store, that is later than its `created`."""
        return self._blobs.written(self.key(number))

    def entries(self) -> list[Release]:
        """Every entry that can be read, oldest first."""
        entries = []
        for number in self.numbers():
            with contextlib.suppress(BrokenBundle):
                entries.append(self.read(number))
        return entries

    def current(self) -> tuple[int, Release | None]:
        """The last entry with its number, or None if nothing is live. If it is damaged, no earlier one is used."""
        unknown = f"it is not known which version of {self._name} is live"
        marked = _MARK in self._blobs.list(f"{self._name}/")  # first, as it is written after the entry
        if numbers := self.numbers():
            try:
                return numbers[-1], self.read(numbers[-1])
            except TooNew as error:
                raise TooNew(f"{unknown}: {error}") from None
            except BrokenBundle as error:
                raise BrokenBundle(f"{unknown}: {error}. Mend that file, or delete it to undo its change") from None
        if marked:
            raise BrokenBundle(
                f"{unknown}: {self._name}/{FOLDER} is missing. Restore it, or delete {self._name}/{_MARK} to start anew"
            )
        return 0, FIRST if self._is_live_without_release() else None

    def lineage(self, start: tuple[int, Release | None] | None = None) -> Iterator[tuple[int, Release]]:
        """The current entry, or another `start`, then each that a further rollback would return to."""
        number, release = start or self.current()
        while release:
            yield number, release
            if release.previous is None or release.previous >= number:
                return
            number = release.previous
            release = self.read(number)

    def mark(self) -> None:
        self._blobs.create(f"{self._name}/{_MARK}", b"")

    def _put_next(self, number: int, data: bytes) -> bool:
        try:
            if not self.put(number, data):
                return False
        except Unreachable as error:
            raise Unreachable(
                f"it is not known whether the release took effect, so look at `actserve show {self._name}`"
                f" before you repeat it: {error}"
            ) from None
        try:
            self.mark()
        except Unreachable as error:  # the next release writes the mark
            logger.warning("the release took effect, but then: %s", error)
        return True

    def _is_live_without_release(self) -> bool:
        versions = Versions(self._blobs, self._name)
        try:
            return versions.manifest(1).provenance is None
        except NotFound:
            return False
        except BrokenBundle:
            return versions.claim_of(1) is None
