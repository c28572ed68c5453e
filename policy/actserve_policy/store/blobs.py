"""All that a store needs from the place where it is kept."""

import os
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Protocol

from actserve_policy.errors import InvalidInput
from actserve_policy.store.bucket import SCHEMES, BucketBlobs
from actserve_policy.store.folder import FolderBlobs


class Blobs(Protocol):
    """Bytes under keys such as `cartpole-a2c/1/manifest.json`. A blob appears whole or not at all, and never changes.

    A failure is `NotFound` if the blob is missing, `BrokenBundle` if it is there but unusable, and `Unreachable` if
    there is no telling. Reading a record adds the fourth, `TooNew`.
    """

    location: str
    """A URL or an absolute path."""
    remote: bool
    """Whether each call is a request over a network."""
    listed: int
    """How many entries the listings so far have gone through, for callers that limit their own polling."""

    def get(self, key: str, max_bytes: int) -> bytes: ...

    def get_end(self, key: str, count: int) -> bytes:
        """The blob's last `count` bytes, or all of it."""

    def written(self, key: str) -> datetime:
        """When the blob arrived in this place. A copy arrives later than its original."""

    def list(self, folder: str, *, stamped: bool = False) -> dict[str, str]:
        """What lies directly in `folder`, which is "" or ends in "/", as the names of its subfolders do.

        With `stamped`, each entry's value is a text that changes if someone replaces or edits it.
        """

    def walk(self, folder: str, after: str = "") -> Iterator[str]:
        """The keys at any depth in `folder` that sort after `after`, in order and relative to `folder`.

        If a blob is replaced meanwhile, by storing one whose key sorts later and then deleting it, one of them is seen.
        """

    def create(self, key: str, data: bytes) -> bool:
        """Stores a blob durably, unless the key is taken. True if the key now holds these very bytes."""

    def delete(self, *keys: str) -> None:
        """A missing blob is no error."""


def open_blobs(location: str | os.PathLike[str], retry_seconds: float | None = None) -> Blobs:
    """`retry_seconds` is for callers that try again themselves, and want to hear of a bucket's failure sooner."""
    text = os.fspath(location)
    scheme = re.match(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]", text)  # a Path has lost the second slash of a URL
    if scheme is None:
        return FolderBlobs(text)
    if scheme[1] not in SCHEMES or not re.fullmatch(r"\w+://[\w.-]+(/[^?#]*)?", text):
        # The rest is not repeated, as it may hold a password.
        raise InvalidInput(
            f"the store's address begins with {scheme[1]}:, but a folder is needed, or the text s3://BUCKET/PREFIX,"
            " gs://BUCKET/PREFIX or az://CONTAINER/PREFIX with no credentials in it"
        )
    return BucketBlobs(text, retry_seconds)
