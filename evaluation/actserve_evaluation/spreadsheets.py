"""The cells and numbers of a CSV file, as spreadsheets write them."""

import contextlib
import csv
import hashlib
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import webencodings

from actserve_policy.errors import InvalidInput, brief, listed

MAX_BYTES = 64 * 2**20
HEADER_WITHIN = 50  # rows
# By decimal mark. Digits may be grouped in threes by the other mark, a space or an apostrophe.
_NUMBER = {
    mark: re.compile(rf"[-+]?([0-9]*|[1-9][0-9]{{0,2}}([{other} '’][0-9]{{3}})+)([{mark}][0-9]*)?([eE][-+]?[0-9]+)?")
    for mark, other in (".,", ",.")
}


class Header(NamedTuple):
    delimiter: str
    line: int
    titles: list[str]
    """As `folded` spells them."""

    @property
    def width(self) -> int:
        return max(i for i, title in enumerate(self.titles) if title) + 1

    def index_of(self, column: str) -> int:
        if self.titles.count(folded(column)) > 1:
            raise InvalidInput(f"the header has more than one column named {column}")
        return self.titles.index(folded(column))


class Sheet(NamedTuple):
    delimiter: str
    rows: Iterator[tuple[int, list[str]]]
    """The line number and the cells in the chosen columns, of each row whose first such cell is not empty."""
    sha256: str


@contextlib.contextmanager
def open_sheet(path: Path, columns: Sequence[str], aliases: Mapping[str, str] | None = None) -> Iterator[Sheet]:
    """The rows below a header that has these columns. An error in the block gets the file's name."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    try:
        if len(data) > MAX_BYTES:
            raise InvalidInput(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
        text = webencodings.decode(data, "utf-8")[0]
        header = find_header(text, columns, aliases or {})
        below = (row for row in csv_rows(text, header.delimiter) if row[0] > header.line)
        yield Sheet(header.delimiter, _chosen_cells(below, header, columns), hashlib.sha256(data).hexdigest())
    except (InvalidInput, csv.Error) as error:
        raise InvalidInput(f"{path}: {error}") from None


def folded(title: str) -> str:
    return " ".join(title.split()).casefold()


def find_header(text: str, columns: Sequence[str], aliases: Mapping[str, str]) -> Header:
    """The first row that has these columns. The delimiter is the one that shows it."""
    nearest: tuple[list[str], list[str]] = list(columns), []
    for delimiter in ",;\t|":
        for line, cells in itertools.islice(csv_rows(text, delimiter), HEADER_WITHIN):
            titles = [aliases.get(title, title) for title in map(folded, cells)]
            present = set(titles)
            lacking = [column for column in columns if folded(column) not in present]
            if not lacking:
                return Header(delimiter, line, titles)
            if len(lacking) < len(nearest[0]):
                nearest = lacking, cells
    lacking, cells = nearest
    wanted = f"{listed(columns[:-1])} and {columns[-1]}"
    why = "the file must be saved as CSV"
    if cells:
        why = f"the nearest lacks {listed(lacking)}, and has {listed([cell[:40] for cell in cells if cell], 30)}"
    raise InvalidInput(f"no header with the columns {wanted} was found; {why}")


def too_many_cells(line: int) -> InvalidInput:
    return InvalidInput(f"line {line} has more cells than the header; a decimal comma needs quotes around it")


def _chosen_cells(
    table: Iterator[tuple[int, list[str]]], header: Header, columns: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    indices = [header.index_of(column) for column in columns]
    width = header.width
    for line, cells in table:
        chosen = [cells[i] if i < len(cells) else "" for i in indices]
        if not chosen[0] and all(chosen[1:]):
            raise InvalidInput(f"line {line} has no {columns[0]}; every row needs its own")
        if chosen[1] and any(cells[width:]):
            raise too_many_cells(line)
        if chosen[0]:
            yield line, chosen


def csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def csv_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row's line number and cells."""
    reader = csv_reader(io.StringIO(text, newline=""), delimiter)
    for cells in reader:
        yield reader.line_num, [" ".join(cell.split()) for cell in cells]


def is_number(text: str) -> bool:
    return any(read_number(text, mark) is not None for mark in _NUMBER)


def read_numbers(cells: Sequence[tuple[int, str]], delimiter: str, noun: str) -> list[float]:
    """The values of cells, each given with its line, by the one decimal mark that fits them all."""
    return _fitting_readings(cells, delimiter, noun)[1]


def decimal_mark(cells: Sequence[tuple[int, str]], delimiter: str, noun: str) -> str:
    """The decimal mark that `read_numbers` would use for these cells."""
    return _fitting_readings(cells, delimiter, noun)[0]


def _fitting_readings(cells: Sequence[tuple[int, str]], delimiter: str, noun: str) -> tuple[str, list[float]]:
    point, comma = ([read_number(text, mark) for _, text in cells] for mark in ".,")
    for (line, text), *readings in zip(cells, point, comma, strict=True):
        if readings == [None, None]:
            raise InvalidInput(f"line {line} has the {noun} {brief(text)}, but a finite number is needed")
    fitting = [(mark, values) for mark, values in ((".", point), (",", comma)) if None not in values]
    if not fitting:
        comma_line, comma_text = cells[point.index(None)]
        point_line, point_text = cells[comma.index(None)]
        raise InvalidInput(
            f"line {comma_line} has a decimal comma ({comma_text}) but line {point_line} a decimal point"
            f" ({point_text}); use one"
        )
    if len(fitting) == 2:
        for (line, text), by_point, by_comma in zip(cells, point, comma, strict=True):
            # In a comma-separated file, a point is always a decimal point.
            if by_point != by_comma and (delimiter != "," or "," in text):
                raise InvalidInput(
                    f"line {line} has the {noun} {text}, which could be {by_point:g} or {by_comma:g};"
                    " save it with another number of decimals than three"
                )
    mark, values = fitting[0]
    return mark, [value for value in values if value is not None]


def read_number(text: str, mark: str) -> float | None:
    text = re.sub(r"^\((.*)\)$", r"-\1", text.replace("−", "-"))  # as accounting formats write a loss
    if not _NUMBER[mark].fullmatch(text):
        return None
    try:
        value = float(re.sub(rf"[^-+0-9eE{mark}]", "", text).replace(mark, "."))
    except ValueError:  # no digits
        return None
    return value if math.isfinite(value) else None
