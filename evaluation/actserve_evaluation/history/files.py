"""The chosen columns of a CSV or Parquet file, in batches of bounded size that can be read several times."""

import contextlib
import csv
import hashlib
import io
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import IO, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import webencodings

from actserve_evaluation.spreadsheets import HEADER_WITHIN, Header, csv_reader, find_header, folded, too_many_cells
from actserve_policy.errors import InvalidInput, listed
from actserve_policy.spaces import Array

MOST_ROWS = 2**17
MOST_CELLS = 2**20
_BLOCK_BYTES = 2**20
_LONGEST_LINE = 2**24
_MOST_CHARACTERS = 2**25


class Batch(NamedTuple):
    numbers: Array
    """Each row's line number in a CSV file, or row number in a Parquet file. Both count from 1."""
    columns: dict[str, pa.Array]


class File(Protocol):
    digest: str
    unit: str
    """"line" or "row", for messages."""
    delimiter: str

    def batches(self) -> Iterator[Batch]: ...


@contextlib.contextmanager
def open_file(path: Path, columns: Sequence[str], optional: Sequence[str] = ()) -> Iterator[File]:
    """Its batches have the `optional` columns only if the file does."""
    with contextlib.ExitStack() as stack:
        try:
            with path.open("rb") as raw:
                is_parquet = raw.read(4) == b"PAR1"
            if is_parquet:
                file: File = ParquetFile(path, columns, optional)
            else:
                file = CsvFile(path, columns, optional, stack.enter_context(tempfile.TemporaryFile()))
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(error) from None
        yield file


class ParquetFile:
    unit = "row"
    delimiter = ","

    def __init__(self, path: Path, columns: Sequence[str], optional: Sequence[str]) -> None:
        self._path = path
        with path.open("rb") as raw:
            self.digest = hashlib.file_digest(raw, "sha256").hexdigest()
        stored = pq.read_schema(path).names
        by_title = {folded(name): name for name in stored}
        found = {name: name if name in stored else by_title.get(folded(name)) for name in [*columns, *optional]}
        if lacking := [name for name in columns if found[name] is None]:
            raise InvalidInput(f"it has no column {listed(lacking)}; its columns are {listed(stored, 30)}")
        self._stored = {name: own for name, own in found.items() if own is not None}

    def batches(self) -> Iterator[Batch]:
        first = 1
        try:
            with pq.ParquetFile(self._path, pre_buffer=False, buffer_size=_BLOCK_BYTES) as parquet:
                wanted = list(set(self._stored.values()))
                for batch in parquet.iter_batches(_batch_rows(parquet, wanted), columns=wanted, use_threads=False):
                    columns = {name: _plain(batch[own]) for name, own in self._stored.items()}
                    yield Batch(np.arange(first, first + len(batch)), columns)
                    first += len(batch)
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(error) from None


def _batch_rows(parquet: pq.ParquetFile, columns: list[str]) -> int:
    """The rows per batch, judged by the first row's size, since a cell may hold a long list."""
    first = next(parquet.iter_batches(1, columns=columns, use_threads=False), None)
    row_bytes = first.nbytes if first else 0
    return int(np.clip(8 * MOST_CELLS // (row_bytes + 1), 1, MOST_ROWS))


def _plain(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return _trimmed(column.cast(pa.string()))
    return column


class CsvFile:
    """Parsing is the slow part, so it is done once, and the chosen cells wait in a temporary file."""

    unit = "line"

    def __init__(self, path: Path, columns: Sequence[str], optional: Sequence[str], scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._sha256 = hashlib.sha256()
        with pa.input_stream(path) as stream:  # it unpacks what is named .gz, .bz2 or .zst
            lines = _lines(webencodings.iter_decode(self._blocks(stream), "utf-8")[0])
            top = list(itertools.islice(lines, HEADER_WITHIN))
            try:
                header = find_header("".join(top), columns, {})
            except csv.Error as error:
                raise InvalidInput(f"it is neither CSV nor Parquet: {error}") from None
            self._names = list(dict.fromkeys([*columns, *(name for name in optional if name in header.titles)]))
            self._keep(_chosen_cells(itertools.chain(top[header.line :], lines), header, self._names))
        self.digest = self._sha256.hexdigest()
        self.delimiter = header.delimiter

    def batches(self) -> Iterator[Batch]:
        self._scratch.seek(0)
        for batch in pa.ipc.open_stream(self._scratch):
            numbers, *columns = batch.columns
            yield Batch(numbers.to_numpy(), dict(zip(self._names, columns, strict=True)))

    def _blocks(self, stream: pa.NativeFile) -> Iterator[bytes]:
        while block := stream.read(_BLOCK_BYTES):
            self._sha256.update(block)
            yield block

    def _keep(self, batches: Iterable[list[pa.Array]]) -> None:
        schema = pa.schema([("", pa.int64())] + [("", pa.string())] * len(self._names))
        with pa.ipc.new_stream(self._scratch, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
            for arrays in batches:
                writer.write_batch(pa.record_batch(arrays, schema=schema))


def _lines(texts: Iterable[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        *whole, rest = io.StringIO(rest + text, newline="").readlines()
        if len(rest) > _LONGEST_LINE:
            raise InvalidInput(f"it has a line of over {_LONGEST_LINE:,} characters, so it is not CSV")
        yield from whole
    if rest:
        yield rest


def _chosen_cells(lines: Iterator[str], header: Header, names: Sequence[str]) -> Iterator[list[pa.Array]]:
    """Batches of line numbers, and of the cells in each column."""
    indices = [header.index_of(name) for name in names]
    pick = itemgetter(*indices)
    width = header.width
    reader = csv_reader(lines, header.delimiter)
    most_rows = 64  # until it is known how long the cells are
    while True:
        numbers = []
        rows = []
        before = reader.line_num
        try:
            for cells in itertools.islice(reader, most_rows):
                if len(cells) != width:
                    if any(map(str.strip, cells[width:])):
                        raise too_many_cells(header.line + reader.line_num)
                    cells += [""] * (width - len(cells))
                numbers.append(reader.line_num)
                rows.append(pick(cells))
        except csv.Error as error:
            line = header.line + (numbers[-1] if numbers else before) + 1
            raise InvalidInput(f"line {line} is not CSV, perhaps for a quote that is never closed: {error}") from None
        if not rows:
            return
        columns = [_trimmed(pa.array(column, pa.string())) for column in zip(*rows, strict=True)]
        row_bytes = sum(column.nbytes for column in columns) // len(rows)
        most_rows = max(1, min(MOST_ROWS, MOST_CELLS // len(names), _MOST_CHARACTERS // row_bytes))
        holds_data = pa.array(~_is_filler(columns, [header.titles[index] for index in indices]))
        yield [column.filter(holds_data) for column in (pa.array(header.line + np.array(numbers)), *columns)]


def _is_filler(columns: list[pa.Array], titles: list[str]) -> Array:
    """Whether each row is empty, or the header again, as in files that were joined."""
    empty = np.ones(len(columns[0]), bool)
    repeated = empty.copy()
    for column, title in zip(columns, titles, strict=True):
        if empty.any():
            empty &= column.is_null().to_numpy(zero_copy_only=False)
        if repeated.any():
            spelt = pc.utf8_lower(pc.utf8_ltrim(column, "\ufeff"))
            repeated &= pc.equal(spelt, title).fill_null(False).to_numpy(zero_copy_only=False)
    filler: Array = empty | repeated
    return filler


def _trimmed(texts: pa.Array) -> pa.Array:
    """An empty cell is null."""
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _unreadable(error: Exception) -> InvalidInput:
    return InvalidInput(f"it cannot be read: {getattr(error, 'strerror', None) or str(error).strip()[:200]}")
