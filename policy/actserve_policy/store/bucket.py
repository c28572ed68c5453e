"""`Blobs` in an object store, through obstore, which takes its credentials from the usual variables."""

import contextlib
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import TypeVar

from actserve_policy.errors import ActserveError, BrokenBundle, NotFound, Unreachable
from actserve_policy.store.odd_keys import list_around_odd_keys
from actserve_policy.store.retrying import attempts
from actserve_policy.store.walking import walk_by_listing

SCHEMES = "s3", "gs", "az"
RETRY_SECONDS = 15.0
PAGE = 1000
"""The entries that one request lists, or deletes."""
_PROBE = ".conditional-writes"
# obstore gives these causes only as text. They are those that the S3 SDKs try again.
_TRANSIENT = re.compile(r"status code: (408|409|429|50[0234])|<Code>RequestTimeout<|HTTP error: (?!builder)")

T = TypeVar("T")


class _Transient(Unreachable):
    """A failure that is worth a retry. If it was a write, it may have taken effect."""


class _OddKey(Unreachable):
    """A listing holds a key that obstore rejects, such as one with `//`."""


class BucketBlobs:
    remote = True

    def __init__(self, url: str, retry_seconds: float | None = None) -> None:
        try:
            from obstore import exceptions, store
        except ModuleNotFoundError:
            raise ActserveError('a bucket needs obstore: in a clone of actserve, run pip install ".[client]"') from None
        self.location = url.rstrip("/")
        self.listed = 0
        self._retry_seconds = RETRY_SECONDS if retry_seconds is None else retry_seconds
        self._errors = exceptions
        self._checked = False
        with self._explaining("open", ""):
            # obstore's own retries leave out conditional writes that were cut off, and conflicts.
            # Any `client_options` would discard those from variables, such as AWS_ALLOW_HTTP and AWS_TIMEOUT.
            self._store = store.from_url(self.location, retry_config={"max_retries": 0})

    def get(self, key: str, max_bytes: int) -> bytes:
        return self._retried("read", key, partial(self._get, key, max_bytes))

    def get_end(self, key: str, count: int) -> bytes:
        def request() -> bytes:
            size = self._store.head(key)["size"]  # Azure takes no range that is counted from the end
            return self._store.get_range(key, start=max(0, size - count), end=size).to_bytes() if size else b""

        return self._retried("read", key, request)

    def written(self, key: str) -> datetime:
        return self._retried("read", key, partial(self._store.head, key))["last_modified"]

    def list(self, folder: str, *, stamped: bool = False) -> dict[str, str]:
        try:
            found = self._retried("list", folder, partial(self._store.list_with_delimiter, folder))
        except _OddKey:
            if not self.location.startswith("s3:"):
                raise
            with self._explaining("list", folder):
                return list_around_odd_keys(self.location, folder)
        entries = {f"{prefix}/": "" for prefix in found["common_prefixes"]}
        entries |= {blob["path"]: f"{blob['e_tag']} {blob['last_modified']}" for blob in found["objects"]}
        self.listed += len(entries)
        # Consoles make a folder by storing an empty object under its name.
        return {key[len(folder) :]: stamp for key, stamp in entries.items() if len(key) > len(folder)}

    def walk(self, folder: str, after: str = "") -> Iterator[str]:
        def page() -> Iterator[str]:
            offset = folder + after if after else None
            blobs = next(iter(self._store.list(folder, offset=offset, chunk_size=PAGE)), [])
            self.listed += len(blobs)
            return (blob["path"][len(folder) :] for blob in blobs)

        while True:
            try:
                keys = [*self._retried("list", folder, page)]
            except _OddKey:
                yield from walk_by_listing(self.list, folder, after)
                return
            yield from filter(None, keys)
            if len(keys) < PAGE:
                return
            after = keys[-1]

    def create(self, key: str, data: bytes) -> bool:
        if not self._checked:
            self._check_conditional_writes()
        sent = False

        def request() -> bool:
            nonlocal sent
            if sent and (held := self._holds(key, data)) is not None:  # the last attempt worked after all
                return held
            sent = True
            if self._put(key, data):
                return True
            if (held := self._holds(key, data)) is None:
                raise _Transient(f"cannot write to {self.location}/{key}: other writes to it conflict with this one")
            return held

        return self._retried("write to", key, request)

    def delete(self, *keys: str) -> None:
        for start in range(0, len(keys), PAGE):
            self._retried("delete", keys[start], partial(self._delete, keys[start : start + PAGE]))

    def _get(self, key: str, max_bytes: int) -> bytes:
        reply = self._store.get(key)
        if reply.meta["size"] > max_bytes:
            raise BrokenBundle(f"{key} is larger than the limit of {max_bytes // 2**20} MiB")
        return reply.bytes().to_bytes()

    def _holds(self, key: str, data: bytes) -> bool | None:
        """None if the key is free."""
        try:
            return self._get(key, len(data)) == data
        except FileNotFoundError:
            return None
        except BrokenBundle:
            return False

    def _put(self, key: str, data: bytes) -> bool:
        """False if the key is taken, or if S3 answers 409 because another write to it is under way."""
        try:
            self._store.put(key, data, mode="create", use_multipart=False)
        except self._errors.AlreadyExistsError:
            return False
        return True

    def _delete(self, keys: tuple[str, ...]) -> None:
        try:
            self._store.delete(keys)
        except FileNotFoundError:  # Google and Azure stop at one that is missing
            for key in keys:
                with contextlib.suppress(FileNotFoundError):
                    self._store.delete(key)

    def _check_conditional_writes(self) -> None:
        """Some servers take the condition and ignore it. Two writers would then overwrite each other."""
        probe = partial(self._retried, "write to", _PROBE, partial(self._put, _PROBE, b""))
        if probe() and probe():
            self.delete(_PROBE)
            raise ActserveError(f"{self.location} does not honour conditional writes, so it cannot be a store")
        self._checked = True

    def _retried(self, verb: str, key: str, request: Callable[[], T]) -> T:
        for _ in attempts(self._retry_seconds):
            try:
                with self._explaining(verb, key):
                    return request()
            except _Transient as error:
                problem = str(error)
        raise Unreachable(problem)

    @contextlib.contextmanager
    def _explaining(self, verb: str, key: str) -> Iterator[None]:
        try:
            yield
        except (self._errors.BaseError, OSError, ValueError, NotImplementedError) as error:
            if isinstance(error, FileNotFoundError) and verb == "read":
                raise NotFound(f"{key} is missing") from None
            # A request's query can hold a signature.
            cause = re.sub(r"(https?://[^\s?]*)\?\S*", r"\1", str(error).partition("\n\nDebug source")[0])
            message = f"cannot {verb} {self.location}/{key}: {' '.join(cause.split())[:500]}"
            if isinstance(error, self._errors.InvalidPathError):
                raise _OddKey(message) from None
            raise (_Transient if _TRANSIENT.search(cause) else Unreachable)(message) from None
