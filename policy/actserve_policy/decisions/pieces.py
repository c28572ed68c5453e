"""Opening one file of the log."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from actserve_policy.decisions.keys import Kind, LogFile
from actserve_policy.decisions.records import ADDED_COLUMNS, METADATA, SOURCES, spaces_of, with_integer_seeds
from actserve_policy.decisions.sources import Seen, Sources
from actserve_policy.errors import BrokenBundle, NotFound, listed
from actserve_policy.spaces import Space
from actserve_policy.store.blobs import Blobs

MAX_FILE_BYTES = 2**30
TEXTS: dict[Kind, set[str]] = {
    "decisions": {"episode_id", "episode_key", "digest", "chosen_by"},
    "rewards": {"episode_id"},
}
"""The columns that are far quicker to read as dictionary arrays."""
_USUAL_FOOTER_BYTES = 2**16

Spaces: TypeAlias = tuple[Space, Space]


class Piece(NamedTuple):
    """Rows of one file."""

    file: LogFile
    table: pa.Table
    spaces: Spaces
    sources: Sources

    def unseen(self, seen: Seen) -> "Piece":
        """Those of the sources that are new, which are then noted."""
        new = seen.take(self.sources)
        if new is None:
            return self
        wanted = np.array([name in new for name in self.sources.rows], bool)
        sources = Sources({name: rows for name, rows in self.sources.rows.items() if name in new})
        return self._replace(table=self.table.filter(wanted[self.sources.of_each_row()]), sources=sources)


class Footer(NamedTuple):
    rows: int
    size: int
    """Of the rows before compression, in bytes."""
    sources: Sources


def open_piece(blobs: Blobs, file: LogFile, columns: Sequence[str] | None, coded: Collection[str] = ()) -> Piece | None:
    """These columns or all, the `coded` ones as dictionary arrays. None if the file has been merged or has expired."""
    try:
        data = blobs.get(file.key, MAX_FILE_BYTES)
    except NotFound:
        return None
    with _blaming(blobs, file):
        parquet = pq.ParquetFile(
            pa.BufferReader(data), read_dictionary=coded or None, pre_buffer=False, page_checksum_verification=True
        )
        spaces, sources = _described(blobs, file, parquet.metadata)
        table = with_integer_seeds(parquet.read(columns, use_threads=False)).replace_schema_metadata()
        if columns is None or table.num_columns < len(columns):
            for name, kind in ADDED_COLUMNS[file.kind].items():
                if name not in table.column_names:
                    table = table.append_column(name, pa.nulls(len(table), kind))
            if lacking := set(columns or ()) - set(table.column_names):
                raise ValueError(f"it lacks {listed(sorted(lacking))}")
            table = table.select(columns or table.column_names)
    return Piece(file, table, spaces, sources)


def read_footer(blobs: Blobs, file: LogFile) -> Footer | None:
    """Without fetching the rows. None if the file has been merged or has expired."""
    try:
        end = blobs.get_end(file.key, _USUAL_FOOTER_BYTES)
        size = int.from_bytes(end[-8:-4], "little") + 8  # Parquet ends with the footer, its length and PAR1
        if len(end) < size <= MAX_FILE_BYTES:
            end = blobs.get_end(file.key, size)
    except NotFound:
        return None
    with _blaming(blobs, file):
        metadata = pq.read_metadata(pa.BufferReader(end))
        _, sources = _described(blobs, file, metadata)
        if sum(sources.rows.values()) != metadata.num_rows:
            raise ValueError("its rows are not those of the files that it names")
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return Footer(metadata.num_rows, size, sources)


def place_of(blobs: Blobs, file: LogFile) -> str:
    return f"{blobs.location}/{file.key}"


def _described(blobs: Blobs, file: LogFile, metadata: pq.FileMetaData) -> tuple[Spaces, Sources]:
    fields = metadata.metadata or {}
    try:
        spaces = _known_spaces(fields.get(METADATA, b""))
    except BrokenBundle:
        spaces = spaces_of(place_of(blobs, file), fields)  # raises again, and names the file
    if not file.generation:
        return spaces, Sources({file.name: metadata.num_rows})
    if SOURCES not in fields:
        raise ValueError("it does not name the files that it replaces")
    return spaces, Sources(fields[SOURCES], place_of(blobs, file))


@lru_cache(16)
def _known_spaces(description: bytes) -> Spaces:
    return spaces_of("", {METADATA: description})


@contextlib.contextmanager
def _blaming(blobs: Blobs, file: LogFile) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, KeyError, ValueError) as error:
        raise BrokenBundle(
            f"{place_of(blobs, file)} is damaged: {str(error).strip()[:200].rstrip('.')}."
            " Restore it, or delete it to do without the episodes that it had a part of"
        ) from None
