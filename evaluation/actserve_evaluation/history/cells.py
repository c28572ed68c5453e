"""One column of a batch, and the numbers and texts in it. A cell that does not fit is named by its line."""

import contextlib
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.spreadsheets import read_number
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array

_TRUTHS = {"true": "1", "false": "0"}
_CURRENCY = re.compile(r"\s*[$€£¥]\s*")
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


@dataclass(frozen=True)
class Cells:
    name: str
    values: pa.Array
    lines: Array
    unit: str

    @property
    def are_text(self) -> bool:
        return bool(self.values.type == pa.string())

    @property
    def empty(self) -> Array:
        empty: Array = self.values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return empty

    def problem(self, index: int, needed: str) -> InvalidInput:
        found = f"no {self.name}" if self.empty[index] else f"the {self.name} {brief(self.values[index].as_py())}"
        return InvalidInput(f"{self.unit} {self.lines[index]} has {found}, but {needed}")

    def check(self, fitting: Array, needed: str) -> None:
        if not fitting.all():
            raise self.problem(int(fitting.argmin()), needed)

    def elements(self) -> "Cells":
        """Flattens cells that hold lists, which text can spell as [1, 2] or [1 2]."""
        values = self.values
        if self.are_text and pc.all(pc.match_substring_regex(values, r"(?s)^\[.*[0-9].*\]$")).as_py():
            values = pc.split_pattern_regex(pc.utf8_trim(values, "[] \r\n"), r"[\s,\[\]]+")
        lines = self.lines
        while isinstance(values.type, _LISTS):
            lengths = pc.list_value_length(values).fill_null(0).to_numpy()
            if (odd := np.flatnonzero((lengths != lengths[0]) | (lengths == 0))).size:
                needed = f"{self.unit} {lines[0]} has {lengths[0]}" if odd[0] else "at least one is needed"
                raise InvalidInput(
                    f"{self.unit} {lines[odd[0]]} has {lengths[odd[0]]} values in {self.name}, but {needed}"
                )
            lines = lines.repeat(lengths[0])
            values = values.flatten()
        return Cells(self.name, values, lines, self.unit)

    def numbers(self, mark: str) -> Array:
        """Read with this decimal mark. NaN for a cell that holds no finite number."""
        plain = self.values
        if self.are_text and mark == ",":
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
        elif pa.types.is_temporal(plain.type) or pa.types.is_nested(plain.type):
            raise InvalidInput(f"the column {self.name} holds {plain.type}, but numbers or text are needed")
        with contextlib.suppress(pa.ArrowInvalid):  # numbers as programs write them are read much faster
            numbers = plain.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return np.where(np.isfinite(numbers), numbers, np.nan)
        return self.each_text(lambda text: number_in(text, mark), np.float64)

    def texts(self) -> pa.Array:
        """The cells as text. 7.0 becomes "7", since an integer column with gaps is often saved as floats."""
        values = self.values
        if pa.types.is_floating(values.type):
            with contextlib.suppress(pa.ArrowInvalid):
                values = pc.if_else(pc.is_nan(values), None, values).cast(pa.int64())
        try:
            texts = values.cast(pa.string())
        except pa.ArrowException:
            raise InvalidInput(f"the column {self.name} holds {values.type}, but numbers or text are needed") from None
        garbled = pc.match_substring(texts, "\ufffd").fill_null(False).to_numpy(zero_copy_only=False)
        self.check(~garbled, "that is not UTF-8: save the file as CSV UTF-8")
        return texts

    def each_text(self, read: Callable[[str], Any], dtype: Any) -> Array:
        """Maps `read` over the cells. It is called once for each distinct text, and gets "" for an empty cell."""
        coded = self.texts().fill_null("").dictionary_encode()
        values: Array = np.array([read(text) for text in coded.dictionary.to_pylist()], dtype)[coded.indices.to_numpy()]
        return values


def label(text: str) -> str:
    """Normalises accents and spaces, so that texts which look the same are one category."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\0", "").split())


def bare_number(text: str) -> str:
    """Strips currency and percent signs, and spells true and false as 1 and 0."""
    text = " ".join(_CURRENCY.sub("", text).removesuffix("%").split())
    return _TRUTHS.get(text.casefold(), text)


def number_in(text: str, mark: str) -> float | None:
    number = read_number(bare_number(text), mark)
    return number / 100 if number and text.endswith("%") else number
