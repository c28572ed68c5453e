"""The versions of one name. A number is claimed for one model before any of its files is written, and for ever.

NAME/.claim-V      the digest of version V
NAME/.partial-V    there while V's files are being written or deleted
NAME/V/            the bundle
"""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime

from actserve_policy.bundle.bundle import MANIFEST, Bundle, read_manifest
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle, NotFound, listed
from actserve_policy.records import MAX_RECORD_BYTES, digest_of, parse_record
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.names import numbers_among

_CLAIM = ".claim-"
_PARTIAL = ".partial-"


class Claim(Record):
    format: int = 1
    digest: str
    created: datetime


class Versions:
    def __init__(self, blobs: Blobs, name: str) -> None:
        self._blobs = blobs
        self._name = name

    def whole(self) -> list[int]:
        entries = self._entries()
        return sorted(set(numbers_among(entries, after="/")).difference(numbers_among(entries, _PARTIAL)))

    def check_whole(self, version: int) -> None:
        if version not in (whole := self.whole()):
            raise NotFound(f"{self._name} has no version {version}; it has {listed(whole[::-1])}") from None

    def partial(self) -> list[int]:
        return numbers_among(self._entries(), _PARTIAL)

    def taken(self) -> list[int]:
        """Every number that has been given out. The versions of 0.1.0 have no claim."""
        entries = self._entries()
        return sorted({*numbers_among(entries, _CLAIM), *numbers_among(entries, after="/")})

    def claim_of(self, version: int) -> Claim | None:
        key = self._key(_CLAIM, version)
        try:
            return parse_record(key, self._blobs.get(key, MAX_RECORD_BYTES), Claim, 1)
        except (NotFound, BrokenBundle):  # a damaged claim still holds its number, and the bundle checks itself
            return None

    def digest(self, version: int) -> str | None:
        """The digest of the model that this number stands for, or None if its claim and its manifest are lost."""
        if claim := self.claim_of(version):
            return claim.digest
        with contextlib.suppress(NotFound, BrokenBundle):
            return digest_of(MANIFEST, self._blobs.get(f"{self._name}/{version}/{MANIFEST}", MAX_RECORD_BYTES))
        return None

    def manifest(self, version: int) -> Manifest:
        with self.blaming(version):
            return read_manifest(self._blobs, f"{self._name}/{version}/")

    def bundle(self, version: int, digest: str | None = None) -> Bundle:
        """The model with this digest or, by default, the one that claimed the number."""
        with self.blaming(version):
            bundle = Bundle.read(self._blobs, f"{self._name}/{version}/")
            if digest is None and (claim := self.claim_of(version)):
                digest = claim.digest
            if digest not in (None, bundle.digest):
                raise BrokenBundle("its files are not those of the model that was published under this number")
        return bundle

    def stamp(self, version: int) -> dict[str, str]:
        """Changes when the version's files do."""
        return self._blobs.list(f"{self._name}/{version}/", stamped=True)

    def claim(self, version: int, digest: str) -> bool:
        """False if someone else has taken the number."""
        claim = Claim(digest=digest, created=datetime.now(UTC))
        return self._blobs.create(self._key(_CLAIM, version), claim.model_dump_json().encode() + b"\n")

    def write(self, version: int, bundle: Bundle) -> None:
        """Stores a claimed version, or what an earlier attempt left out of it."""
        self.hide(version)
        for file, data in bundle.contents().items():
            if not self._blobs.create(key := f"{self._name}/{version}/{file}", data):
                raise BrokenBundle(f"{key} exists already with other contents")
        self.show(version)

    def hide(self, version: int) -> None:
        self._blobs.create(self._key(_PARTIAL, version), b"")

    def hidden_since(self, version: int) -> datetime | None:
        with contextlib.suppress(NotFound):
            return self._blobs.written(self._key(_PARTIAL, version))
        return None

    def show(self, version: int) -> None:
        self._blobs.delete(self._key(_PARTIAL, version))

    def delete(self, version: int) -> None:
        """Deletes the files of a version that has been hidden. Its claim stays."""
        folder = f"{self._name}/{version}/"
        self._blobs.delete(folder + MANIFEST)
        self._delete_folder(folder)
        self.show(version)

    @contextlib.contextmanager
    def blaming(self, version: int) -> Iterator[None]:
        """Names the version in a failure, and tells one that is not there from one that lacks a file."""
        try:
            yield
        except NotFound as error:
            self.check_whole(version)
            raise BrokenBundle(f"{self._name}@{version}: {error}") from None
        except BrokenBundle as error:
            raise type(error)(f"{self._name}@{version}: {error}") from None

    def _delete_folder(self, folder: str) -> None:
        for entry in self._blobs.list(folder):
            (self._delete_folder if entry.endswith("/") else self._blobs.delete)(folder + entry)

    def _entries(self) -> dict[str, str]:
        return self._blobs.list(f"{self._name}/")

    def _key(self, kind: str, version: int) -> str:
        return f"{self._name}/{kind}{version}"
