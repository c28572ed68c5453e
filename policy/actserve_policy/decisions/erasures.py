"""Which keys and episodes have been erased: `NAME/erasures/`, which holds only their hashes.

An `asked-` record is stored before any row is removed, and from then on no reader gives those rows. Once the files are
rid of them, it is folded into a `done-` record, which stays to catch the rows that arrive later.
"""

import hashlib
import re
import zlib
from collections.abc import Collection, Iterable
from datetime import datetime
from secrets import token_hex
from typing import Annotated, TypeAlias

import numpy as np
import pyarrow as pa
from pydantic import AwareDatetime, StringConstraints

from actserve_policy.decisions.keys import ERASURES, UNFINISHED_ERASURE, Kind
from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle, NotFound
from actserve_policy.records import MAX_RECORD_BYTES, parse_record
from actserve_policy.spaces import Array
from actserve_policy.store.blobs import Blobs

FORMAT = 1
ID_COLUMNS: dict[Kind, tuple[str, ...]] = {"decisions": ("episode_id", "episode_key"), "rewards": ("episode_id",)}
"""Those that tell whether a row is erased."""
_RECORD = re.compile(rf"(?:{UNFINISHED_ERASURE}|done-(?P<generation>[0-9]{{9}})-)[0-9a-f]{{16}}\.json")
_EPISODES_PER_RECORD = 100_000
_CRC_DIGITS = 8

Fingerprint: TypeAlias = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}$")]


class Erasure(Record):
    format: int = FORMAT
    keys: list[Fingerprint]
    episodes: list[Fingerprint]
    since: AwareDatetime | None = None
    """No earlier file holds their rows."""


def fingerprint(text: bytes) -> str:
    """The CRC-32, which is quick enough to take of every id that is read, and then 128 bits of the SHA-256."""
    return f"{zlib.crc32(text):08x}{hashlib.sha256(text).hexdigest()[:32]}"


class _Fingerprints:
    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._crcs: set[int] = set()

    def update(self, fingerprints: Collection[str]) -> None:
        self._whole.update(fingerprints)
        self._crcs.update(int(one[:_CRC_DIGITS], 16) for one in fingerprints)

    def among(self, column: pa.ChunkedArray) -> Array:
        if not self._whole or column.null_count == len(column):
            return np.zeros(len(column), bool)
        coded = column.combine_chunks().dictionary_encode()
        texts = coded.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False)
        erased = np.zeros(len(texts) + 1, bool)
        suspects = np.fromiter(map(self._crcs.__contains__, map(zlib.crc32, texts)), bool, len(texts))
        for index in np.flatnonzero(suspects):
            erased[index] = fingerprint(texts[index]) in self._whole
        rows: Array = erased[coded.indices.fill_null(-1).to_numpy()]
        return rows


class Erasures:
    """What the log's records said at the last `refresh`."""

    def __init__(self, blobs: Blobs, name: str) -> None:
        self._blobs = blobs
        self._folder = f"{name}/{ERASURES}"
        self._keys = _Fingerprints()
        self._episodes = _Fingerprints()
        self.records: dict[str, Erasure] = {}

    def refresh(self) -> None:
        gone: set[str] = set()
        while True:
            names = [name for name in self._blobs.walk(self._folder) if _RECORD.fullmatch(name) and name not in gone]
            records = {name: self.records.get(name) or self._read(name) for name in names}
            self.records = {name: record for name, record in records.items() if record}
            if len(self.records) == len(records):
                return
            gone |= records.keys() - self.records.keys()  # folded into another since they were listed

    def erased(self, table: pa.Table) -> Array:
        """Whether each row is. The table has the `ID_COLUMNS` of its kind."""
        erased = self._episodes.among(table["episode_id"])
        if "episode_key" in table.column_names:
            erased |= self._keys.among(table["episode_key"])
        return erased

    def applied(self, table: pa.Table) -> pa.Table:
        return table.filter(~erased) if self.records and (erased := self.erased(table)).any() else table

    def unlisted_episodes(self, erased_rows: pa.Table) -> set[str]:
        """The episodes of these rows that no record names, so that their rewards do not count as erased yet."""
        ids = erased_rows["episode_id"]
        return set(ids.filter(~self._episodes.among(ids)).drop_null().to_pylist())

    def add(self, keys: Iterable[str], episodes: Iterable[str], since: datetime | None = None) -> None:
        hashed_keys = {fingerprint(key.encode()) for key in keys}
        hashed_episodes = {fingerprint(episode.encode()) for episode in episodes}
        self._write(UNFINISHED_ERASURE, hashed_keys, hashed_episodes, since)
        self.refresh()

    def unfinished(self) -> dict[str, Erasure]:
        return {name: record for name, record in self.records.items() if name.startswith(UNFINISHED_ERASURE)}

    def finish(self, finished: dict[str, Erasure]) -> None:
        """Folds these records, and the earlier ones that have room, into new ones."""
        done = {name: record for name, record in self.records.items() if not name.startswith(UNFINISHED_ERASURE)}
        folded = finished | {name: one for name, one in done.items() if len(one.episodes) < _EPISODES_PER_RECORD}
        generation = max((int(name.split("-")[1]) for name in done), default=0) + 1
        keys = {key for record in folded.values() for key in record.keys}
        episodes = {episode for record in folded.values() for episode in record.episodes}
        self._write(f"done-{generation:09}-", keys, episodes, None)
        self._blobs.delete(*(self._folder + name for name in folded))
        self.refresh()

    def _write(self, prefix: str, keys: set[str], episodes: set[str], since: datetime | None) -> None:
        """The keys come first, as their episodes can be found again from them."""
        ordered = sorted(episodes)
        for start in range(0, len(ordered) or 1, _EPISODES_PER_RECORD):
            part = ordered[start : start + _EPISODES_PER_RECORD]
            record = Erasure(keys=[] if start else sorted(keys), episodes=part, since=since)
            self._blobs.create(f"{self._folder}{prefix}{token_hex(8)}.json", record.model_dump_json().encode() + b"\n")

    def _read(self, name: str) -> Erasure | None:
        key = self._folder + name
        try:
            record = parse_record(key, self._blobs.get(key, MAX_RECORD_BYTES), Erasure, FORMAT)
        except NotFound:
            return None
        except BrokenBundle as error:
            raise type(error)(f"it is not known which rows of {self._blobs.location} are erased: {error}") from None
        self._keys.update(record.keys)
        self._episodes.update(record.episodes)
        return record
