"""An append-only log of JSON records: `1.json`, `2.json` and so on, of which the last one is in force."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Generic, TypeVar

from pydantic import AwareDatetime

from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.records import MAX_RECORD_BYTES, parse_record
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.names import numbers_among


class Entry(Record):
    format: int
    created: AwareDatetime | None = None
    """Set by `append`."""


E = TypeVar("E", bound=Entry)


class NumberedLog(Generic[E]):
    """It needs no lock: only one writer can create the file with the next number."""

    def __init__(self, blobs: Blobs, folder: str, kind: type[E], newest_format: int) -> None:
        self._blobs = blobs
        self._folder = folder
        self._kind = kind
        self._newest_format = newest_format

    def key(self, number: int) -> str:
        return f"{self._folder}{number}.json"

    def numbers(self) -> list[int]:
        """The entries' numbers, ascending."""
        return numbers_among(self._blobs.list(self._folder), after=".json")

    def stored(self, number: int) -> bytes:
        try:
            return self._blobs.get(self.key(number), MAX_RECORD_BYTES)
        except NotFound as error:
            raise BrokenBundle(str(error)) from None

    def read(self, number: int) -> E:
        return parse_record(self.key(number), self.stored(number), self._kind, self._newest_format)

    def current(self) -> tuple[int, E | None]:
        """The last entry with its number, or 0 and None."""
        numbers = self.numbers()
        return (numbers[-1], self.read(numbers[-1])) if numbers else (0, None)

    def put(self, number: int, data: bytes) -> bool:
        """False if the number is taken by another entry."""
        return self._blobs.create(self.key(number), data)

    def append(self, change: Callable[[int, E | None], E | None]) -> E | None:
        """Records `change(number, current)`, unless that is None. If another writer is first, it is called again."""
        while True:
            number, current = self.current()
            entry = change(number, current)
            if entry is None:
                return None
            entry = entry.model_copy(update={"created": datetime.now(UTC)})
            if self._put_next(number + 1, self._encode(entry)):
                return entry
            if number + 1 not in self.numbers():
                raise BrokenBundle(f"{self.key(number + 1)} is taken by something that is not a file")

    def _put_next(self, number: int, data: bytes) -> bool:
        return self.put(number, data)

    def _encode(self, entry: E) -> bytes:
        data = entry.model_dump_json(indent=2).encode() + b"\n"
        try:
            parse_record("the record", data, self._kind, self._newest_format)
        except BrokenBundle as error:
            raise InvalidInput(f"servers could not read it: {error}") from None
        return data
