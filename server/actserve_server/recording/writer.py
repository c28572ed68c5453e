"""A bounded queue, and the thread that turns it into files. Adding to it never waits for the log."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import pyarrow as pa

from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.records import FileNamer, encode
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import ActserveError
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.retrying import hedged
from actserve_server.metrics.counters import Counters, Series
from actserve_server.settings import MIB, Settings

_RETRY_SECONDS = 0.5
_SILENT_SECONDS = 2
_SLOW_BYTES_PER_SECOND = 2**18
_WARNING_SECONDS = 10
_FILES_AT_ONCE = 8
_FILE_BYTES = 4 * MIB  # of the queue. Larger files take fresh memory, which costs more than encoding them

Entry = TypeVar("Entry")

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _File(Generic[Entry]):
    """What will be one file."""

    info: PolicyInfo
    entries: list[Entry] = field(default_factory=list)
    rows: int = 0
    size: int = 0
    extra: int = 0
    """The part of `size` that is beyond the queue's limit."""
    waiting: list[Future[None]] = field(default_factory=list)


class Writer(Generic[Entry]):
    """Writes one kind of file. Any thread may add. `to_table` makes a file's rows of its entries."""

    def __init__(
        self,
        kind: Kind,
        to_table: Callable[[PolicyInfo, list[Entry]], pa.Table],
        blobs: Blobs,
        settings: Settings,
        counters: Counters,
    ) -> None:
        self._kind = kind
        self._to_table = to_table
        self._blobs = blobs
        self._counters = counters
        self._seconds = settings.decisions_flush
        self._max_bytes = settings.decisions_queue_mib * MIB
        self._file_bytes = min(_FILE_BYTES, self._max_bytes // 4)
        self._namer = FileNamer()
        self._lock = threading.Lock()
        self._files: list[_File[Entry]] = []
        self._open: dict[str, _File[Entry]] = {}
        self._rows = 0
        self._bytes = 0
        """Of all that has been added and is not stored yet."""
        self._extra = 0
        """Of the one large entry that does not count towards the limit."""
        self._filled = threading.Event()
        self._urgent = threading.Event()
        self._stored = threading.Event()
        self._stored.set()
        self._failing: set[str] = set()
        """The keys of the files whose writing has failed or stalled."""
        self._closing = False
        self._dropped = 0
        self._warned_at = -float(_WARNING_SECONDS)
        threading.Thread(target=self._run, name=f"log-{kind}", daemon=True).start()

    def add(self, info: PolicyInfo, entry: Entry, rows: int, size: int, stored: Future[None] | None = None) -> bool:
        """False if there is no room for `size` bytes. With `stored`, which gets the outcome, it is written at once.

        One entry of over half the queue may exceed the limit, so that a healthy log never drops a call for its size.
        """
        with self._lock:
            extra = size if size > self._max_bytes // 2 and not self._extra else 0
            if not extra and self._bytes - self._extra + size > self._max_bytes:
                return False
            file = self._open.get(info.name)
            if file is None or (file.info is not info and not _same_spaces(file.info, info)):
                file = _File(info)
                self._open[info.name] = file
                self._files.append(file)
                self._stored.clear()
                self._filled.set()
            file.entries.append(entry)
            file.rows += rows
            file.size += size
            self._rows += rows
            self._bytes += size
            if extra:
                file.extra = extra
                self._extra = extra
            if stored:
                file.waiting.append(stored)
            if full := file.size >= self._file_bytes:
                del self._open[info.name]
            if stored or full or self._closing or self._bytes > self._max_bytes // 2:
                self._urgent.set()
        return True

    def count_dropped(self, policy: str, rows: int) -> None:
        self._counters.add(Series("log_dropped", policy, labels=(self._kind,)), rows)
        with self._lock:
            self._dropped += rows
            if time.monotonic() < self._warned_at + _WARNING_SECONDS:
                return
            self._warned_at = time.monotonic()
        logger.warning("the decision log cannot keep up", extra={"kind": self._kind, "dropped": self._dropped})

    def gauges(self) -> dict[Series, float]:
        kind = (self._kind,)
        return {
            Series("log_queue_bytes", labels=kind): self._bytes,
            Series("log_failing", labels=kind): bool(self._failing),
        }

    def hurry(self) -> None:
        """From now on, nothing waits for its interval."""
        self._closing = True
        self._urgent.set()

    def wait(self, deadline: float) -> None:
        """Until all is stored, or `time.monotonic` reaches the deadline."""
        self._stored.wait(max(0, deadline - time.monotonic()))
        if lost := self._dropped + self._rows:
            logger.error("the decision log is incomplete", extra={"kind": self._kind, "dropped": lost})

    def _run(self) -> None:
        with ThreadPoolExecutor(_FILES_AT_ONCE, f"log-{self._kind}") as threads:
            due = 0.0
            while self._filled.wait():
                # Entries that came during the last write are due one interval after that write began.
                self._urgent.wait(due - time.monotonic() if due else self._seconds)
                with self._lock:
                    files = self._files
                    self._files = []
                    self._open = {}
                    self._filled.clear()
                    self._urgent.clear()
                began = time.monotonic()
                keys = [self._namer.next(file.info.name, self._kind).key for file in files]
                list(threads.map(self._write, files, keys))
                del files
                with self._lock:
                    due = began + self._seconds if self._files else 0
                    if not self._files:
                        self._stored.set()

    def _write(self, file: _File[Entry], key: str) -> None:
        failure = None
        try:
            data = encode(self._to_table(file.info, file.entries))
            file.entries.clear()
            self._store(key, data)
            self._counters.add(Series("log_written", file.info.name, labels=(self._kind,)), file.rows)
        except Exception as error:
            logger.exception("a file of the decision log could not be made")
            self.count_dropped(file.info.name, file.rows)
            failure = error
        with self._lock:
            self._rows -= file.rows
            self._bytes -= file.size
            self._extra -= file.extra
        for stored in file.waiting:
            with contextlib.suppress(InvalidStateError):  # its caller has given up
                if failure:
                    stored.set_exception(failure)
                else:
                    stored.set_result(None)

    def _store(self, key: str, data: bytes) -> None:
        """Tries until it works. The key stays the same, in case an attempt that seemed to fail did not."""
        patience = _SILENT_SECONDS + len(data) / _SLOW_BYTES_PER_SECOND
        try:
            while True:
                try:
                    created = hedged(
                        lambda: self._blobs.create(key, data),
                        patience,
                        lambda: self._note_failure(key, f"{self._blobs.location} does not answer"),
                    )
                    break
                except ActserveError as error:
                    self._note_failure(key, str(error))
                    time.sleep(_RETRY_SECONDS)
        finally:
            with self._lock:
                mended = self._failing == {key}
                self._failing.discard(key)
        if not created:
            raise FileExistsError(key)
        if mended:
            logger.info("the decision log is being written again")

    def _note_failure(self, key: str, problem: str) -> None:
        with self._lock:
            first = not self._failing
            self._failing.add(key)
        if first:
            logger.error("the decision log cannot be written", extra={"problem": problem})


def _same_spaces(first: PolicyInfo, second: PolicyInfo) -> bool:
    """False only if the name was made again."""
    return first.observation_space == second.observation_space and first.action_space == second.action_space
