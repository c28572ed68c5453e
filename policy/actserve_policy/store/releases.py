"""Which version of a policy is live: an append-only log in `NAME/releases/`, of which the last entry alone counts."""

import contextlib
import hashlib
import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import AwareDatetime, Field

from actserve_policy.description import Record, Uint32
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound, TooNew, Unreachable
from actserve_policy.records import MAX_RECORD_BYTES, parse_record
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.names import numbers_among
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


class Release(Record):
    format: int = FORMAT
    change: Literal["publish", "promote", "canary", "rollback"]
    live: Uint32
    live_digest: str | None = None
    """None in the releases of 0.1.0."""
    canary: Canary | None = None
    canary_digest: str | None = None
    previous: int | None = Field(default=None, ge=0)
    """The entry whose live version a rollback returns to. 0 is the state before the first entry."""
    created: AwareDatetime | None = None
    evidence: dict[str, Any] = Field(default_factory=dict)

    @property
    def versions(self) -> dict[int, str | None]:
        """The digests of the live version and the canary."""
        return {self.live: self.live_digest} | ({self.canary.version: self.canary_digest} if self.canary else {})


FIRST = Release(change="publish", live=1)
"""Entry 0, for a name whose version 1 was written by 0.1.0. That made it live without a release."""


class ReleaseLog:
    def __init__(self, blobs: Blobs, name: str) -> None:
        self._blobs, self._name = blobs, name

    def numbers(self) -> list[int]:
        """The entries' numbers, ascending."""
        return numbers_among(self._blobs.list(f"{self._name}/{FOLDER}"), after=".json")

    def read(self, number: int) -> Release:
        return parse_record(self.key(number), self.stored(number), Release, FORMAT) if number else FIRST

    def stored(self, number: int) -> bytes:
        try:
            return self._blobs.get(self.key(number), MAX_RECORD_BYTES)
        except NotFound as error:
            raise BrokenBundle(str(error)) from None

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
        """The last entry with its number, or None if nothing is live. An earlier entry never takes its place."""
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
            number, release = release.previous, self.read(release.previous)

    def append(self, change: Callable[[int, Release | None], Release | None]) -> Release | None:
        """Records `change(number, current)`, unless that is None. If another writer is first, it is asked again."""
        while True:
            number, current = self.current()
            release = change(number, current)
            if release is None:
                return None
            release = release.model_copy(update={"created": datetime.now(UTC)})
            data = release.model_dump_json(indent=2).encode() + b"\n"
            try:
                parse_record("the release", data, Release, FORMAT)
            except BrokenBundle as error:
                raise InvalidInput(f"servers could not read it: {error}") from None
            if self._put_new(number + 1, data):
                try:
                    self.mark()
                except Unreachable as error:  # the next release writes the mark
                    logger.warning("the release took effect, but then: %s", error)
                return release
            if number + 1 not in self.numbers():
                raise BrokenBundle(f"{self.key(number + 1)} is taken by something that is no release")

    def put(self, number: int, data: bytes) -> bool:
        return self._blobs.create(self.key(number), data)

    def mark(self) -> None:
        self._blobs.create(f"{self._name}/{_MARK}", b"")

    def _put_new(self, number: int, data: bytes) -> bool:
        try:
            return self.put(number, data)
        except Unreachable as error:
            raise Unreachable(
                f"it is not known whether the release took effect, so look at `actserve show {self._name}`"
                f" before you repeat it: {error}"
            ) from None

    def _is_live_without_release(self) -> bool:
        versions = Versions(self._blobs, self._name)
        try:
            return versions.manifest(1).provenance is None
        except NotFound:
            return False
        except BrokenBundle:
            return versions.claim_of(1) is None

    def key(self, number: int) -> str:
        return f"{self._name}/{FOLDER}{number}.json"
