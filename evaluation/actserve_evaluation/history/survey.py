"""A first pass over a file, to learn what its columns hold and how it spells numbers and dates."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.history.cells import Cells, bare_number, number_in
from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.files import File
from actserve_evaluation.history.times import DateOrder
from actserve_evaluation.spreadsheets import decimal_mark
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

MOST_CATEGORIES = 10_000
_MOST_NUMBERS = 500
_NO_VALUE = pa.array(["na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n", "?"])


class Contents:
    """What one column holds."""

    def __init__(self, name: str, may_be_labels: bool) -> None:
        """Fewer distinct numbers are kept unless they `may_be_labels`, since a file can have thousands of columns."""
        self.name = name
        self._may_be_labels = may_be_labels
        self.width = 0
        """How many numbers each cell has."""
        self.is_list = False
        self.rows = 0
        self.texts: set[str] | None = set()
        """The different cells, unless they are too many to be categories."""
        self._numbers = 0
        self._words = 0
        self._ranges = dict.fromkeys(".,", (math.inf, -math.inf))
        self.mark_evidence: dict[str, tuple[int, str]] = {}
        """Cells, with their line numbers, that settle the decimal mark or leave it in doubt."""

    @property
    def is_text(self) -> bool:
        """By majority: a stray word among numbers is a bad row, and does not make the column categorical."""
        return self._words > self._numbers and not self.is_list

    def range(self, mark: str) -> tuple[float, float]:
        return self._ranges[mark]

    def distinct_numbers(self, mark: str) -> list[float]:
        """In ascending order. Empty if there were too many to keep."""
        return sorted({number for text in self.texts or () if (number := number_in(text, mark)) is not None})

    def note(self, cells: Cells) -> None:
        elements = cells.elements()
        self.is_list |= elements.values is not cells.values
        self.width = self.width or len(elements.values) // len(cells.values)
        self.rows += len(cells.values)
        if self.is_text and self.texts is None:
            return  # too many categories, so the column will be refused
        by_point = elements.numbers(".")
        is_number = ~np.isnan(by_point)
        readings = {".": by_point, ",": by_point}
        if elements.are_text and not ("." in self.mark_evidence and is_number.all()):
            readings[","] = elements.numbers(",")
            is_number |= ~np.isnan(readings[","])
            if not self.is_list:
                self._note_marks(elements, by_point, readings[","])
        if elements.are_text:
            self._words += len(is_number) - int(np.count_nonzero(is_number | _lack_value(elements)))
        self._numbers += int(np.count_nonzero(is_number))
        for mark, numbers in readings.items():
            low, high = self._ranges[mark]
            self._ranges[mark] = np.fmin.reduce(numbers, initial=low), np.fmax.reduce(numbers, initial=high)
        if self.texts is not None and not self.is_list:
            most = MOST_CATEGORIES if self.is_text or self._may_be_labels else _MOST_NUMBERS
            self.texts.update(pc.unique(cells.texts().fill_null(""))[: most + 1].to_pylist())
            self.texts = self.texts if len(self.texts) <= most else None

    def _note_marks(self, cells: Cells, by_point: Array, by_comma: Array) -> None:
        differing = np.abs(by_point - by_comma) > 0
        has_comma = pc.match_substring(cells.values, ",").fill_null(False).to_numpy(zero_copy_only=False)
        kinds = {
            ".": ~np.isnan(by_point) & np.isnan(by_comma),
            ",": np.isnan(by_point) & ~np.isnan(by_comma),
            "doubtful point": differing & ~has_comma,
            "doubtful comma": differing & has_comma,
        }
        for kind, held in kinds.items():
            if held.any():
                first = int(held.argmax())
                self.mark_evidence.setdefault(kind, (int(cells.lines[first]), bare_number(cells.values[first].as_py())))


class Survey(NamedTuple):
    contents: dict[str, Contents]
    decimal_mark: str
    day_first: bool

    def mark_of(self, column: str) -> str:
        """The column's decimal mark. In a list it is always a point, since commas separate the elements."""
        return "." if column in self.contents and self.contents[column].is_list else self.decimal_mark


def cells_of(file: File) -> Iterator[dict[str, Cells]]:
    """Each batch that has rows, by column."""
    for batch in file.batches():
        if len(batch.numbers):
            yield {name: Cells(name, values, batch.numbers, file.unit) for name, values in batch.columns.items()}


def survey_of(file: File, columns: Columns) -> Survey:
    names = [*columns.observation, *columns.action, *filter(None, (columns.reward, columns.probability))]
    contents = {name: Contents(name, name in columns.action + columns.category) for name in names}
    order = DateOrder()
    for batch in cells_of(file):
        for name, column in contents.items():
            column.note(batch[name])
        if columns.time:
            order.note(batch[columns.time])
    if not contents[names[0]].rows:
        raise InvalidInput("it has no rows")
    numeric = [column for name, column in contents.items() if not (column.is_text or name in columns.category)]
    mark_evidence = sorted(cell for column in numeric for cell in column.mark_evidence.values())
    return Survey(contents, decimal_mark(mark_evidence, file.delimiter, "number"), order.day_first())


def _lack_value(cells: Cells) -> Array:
    spelt_out = pc.is_in(pc.utf8_lower(cells.values), _NO_VALUE).to_numpy(zero_copy_only=False)
    lacking: Array = cells.empty | spelt_out
    return lacking
