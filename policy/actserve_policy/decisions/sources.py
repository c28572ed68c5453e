"""How each row is read once, although for a while two files may hold it.

A row's source is the file that a server wrote it to. A merged file holds its sources whole and end to end, and names
them. So a reader only has to take each source from the first file in which it meets it.
"""

import base64
import zlib
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np
from pydantic import NonNegativeInt, TypeAdapter

from actserve_policy.errors import BrokenBundle
from actserve_policy.spaces import Array

_ROWS_BY_NAME = TypeAdapter(dict[str, NonNegativeInt])


class Sources:
    """A merged file has thousands, so they are unpacked only if a second file of its hour is read."""

    def __init__(self, sources: bytes | dict[str, int], place: str = "") -> None:
        """`place` is the location of the file that packed sources came from, for errors."""
        self._sources = sources
        self._place = place

    @cached_property
    def rows(self) -> dict[str, int]:
        """The number of rows of each source, by name and in the file's order. It is 0 if all were erased."""
        if isinstance(self._sources, dict):
            return self._sources
        try:
            return _ROWS_BY_NAME.validate_json(zlib.decompress(base64.b64decode(self._sources)))
        except (ValueError, zlib.error):
            raise BrokenBundle(f"{self._place} is damaged: the names of the files that it replaces are lost") from None

    def packed(self) -> bytes:
        return base64.b64encode(zlib.compress(_ROWS_BY_NAME.dump_json(self.rows)))

    def of_each_row(self) -> Array:
        """The index of each row's source."""
        return np.arange(len(self.rows)).repeat(list(self.rows.values()))


class Seen:
    """The sources of one hour that a reader has read. Their hashes take a tenth of the memory of a set."""

    def __init__(self) -> None:
        self._hashes = np.zeros(0, np.int64)
        self._first: Sources | None = None

    def __bool__(self) -> bool:
        return bool(self._first or len(self._hashes))

    def unseen(self, names: Collection[str]) -> list[str]:
        if self._first:
            self.add(self._first.rows)
            self._first = None
        if not len(self._hashes):
            return list(names)
        hashes = np.fromiter(map(hash, names), np.int64, len(names))
        nearest = self._hashes.take(np.searchsorted(self._hashes, hashes), mode="clip")
        return [name for name, seen in zip(names, (nearest == hashes).tolist(), strict=True) if not seen]

    def add(self, names: Iterable[str]) -> None:
        hashes = np.sort(np.fromiter(map(hash, names), np.int64))
        self._hashes = np.insert(self._hashes, np.searchsorted(self._hashes, hashes), hashes)

    def take(self, sources: Sources) -> set[str] | None:
        """Notes the sources. Gives those that are new, or None if all are."""
        if not self:
            self._first = sources
            return None
        new = self.unseen(sources.rows)
        self.add(new)
        return None if len(new) == len(sources.rows) else set(new)
