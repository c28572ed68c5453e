"""Q-tables as CSV, the way numpy, pandas and spreadsheets save them: with or without a header and columns of states."""

import contextlib
import csv
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.spreadsheets import csv_rows, is_number, read_numbers
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.models.table import StateIndex
from actserve_policy.spaces import Array, Discrete
from actserve_trainer.importing.conversion import Ambiguous, ImportOptions
from actserve_trainer.importing.tables.files import Pairs
from actserve_trainer.importing.tables.keys import action_number

_STATE_TITLE = re.compile(r"|unnamed: \d+|index|level_\d+|s|obs(ervation)?s?|states?\b.*|state_.*", re.IGNORECASE)
_ACTION_TITLE = re.compile(r"a|actions?", re.IGNORECASE)
_COUNTED = re.compile(r"([0-9]+)([.,]0+)?")
_SAMPLE_LINES = 200


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_csv(text: str, given: ImportOptions) -> Any:
    """An array, or pairs keyed by state, or by state and action."""
    delimiter = _delimiter(text)
    try:
        rows = _table(text, delimiter)
    except csv.Error as error:
        raise InvalidInput(f"the file is not CSV: {error}") from None
    header = rows.pop(0).cells if _has_header(rows, given) else None
    if header:
        order = _column_order(header, rows)
        header = [header[i] for i in order]
        rows = [_Row(line, [cells[i] for i in order]) for line, cells in rows]
    if header and len(header) >= 3 and _ACTION_TITLE.fullmatch(header[-2]):  # a row for each state and action
        keys = len(header) - 1
    else:
        keys = _key_columns(header, rows, given)
    values = _values(rows, keys, delimiter)
    if header and values.shape[1] > 1:
        values = values[:, _action_order(header[keys:], given)]
    if keys == 0:
        return values
    by_action = bool(header and _ACTION_TITLE.fullmatch(header[keys - 1]))
    # pandas numbers the rows in a column of its own, even where others hold the state.
    parts = len(StateIndex(given.observation_space).counts) if given.observation_space else 1
    numbered = keys > 1 + by_action and (keys > parts + by_action or not is_number(rows[0].cells[1]))
    first = int(numbered and _counts_from_0(_column(rows, 0)) and not (header and header[0][:1].lower() == "s"))
    names = (" ".join(_whole(cell) for cell in row.cells[first:keys]) for row in rows)
    return Pairs(zip(names, values[:, 0] if by_action else values, strict=True))


def _delimiter(text: str) -> str:
    """The first delimiter that most lines have outside quotes. The comma is tried last, as it may be a decimal mark."""
    sample = [re.sub(r'"[^"]*"', "", line) for line in text[: 2**20].splitlines()[:_SAMPLE_LINES] if line.strip()]
    return next((mark for mark in ";\t|," if 2 * sum(mark in line for line in sample) > len(sample)), " ")


def _table(text: str, delimiter: str) -> list[_Row]:
    """Rows of one length, without the titles above them, and empty rows and columns."""
    # numpy writes a header as a comment.
    rows = [_Row(*row) for row in csv_rows(text.removeprefix("# "), delimiter) if any(row[1])]
    start = next((i for i, row in enumerate(rows) if row.cells[1:] and any(map(is_number, row.cells))), None)
    if start is None:
        raise InvalidInput("the file has no row of Q-values: save it as CSV, with a column for each action")
    # Of several rows of words, the header is the one that names the state, or else the last.
    wide = [row for row in rows[:start] if _filled(row) >= max(2, _filled(rows[start]) - 1)]
    naming = [row for row in wide if any(map(_names_state, row.cells))]
    rows = (naming or wide)[-1:] + rows[start:]
    used = sorted({i for row in rows for i, cell in enumerate(row.cells) if cell})
    for row in rows:
        if len(row.cells) <= used[-1]:
            longest = next(other for other in rows if any(other.cells[used[-1] :]))
            raise InvalidInput(
                f"the table is ragged: line {row.line} has {len(row.cells)} cells, but line {longest.line} has"
                f" {used[-1] + 1}. Each row needs a Q-value for every action"
            )
    return [_Row(row.line, [row.cells[i] for i in used]) for row in rows]


def _filled(row: _Row) -> int:
    return sum(map(bool, row.cells))


def _names_state(title: str) -> bool:
    return bool(title and _STATE_TITLE.fullmatch(title))


def _has_header(rows: list[_Row], given: ImportOptions) -> bool:
    """pandas titles the columns 0, 1, 2, which could be Q-values too."""
    first = rows[0].cells
    if len(rows) == 1:
        return False
    titles = [_whole(cell) for cell in first if is_number(cell)]
    if not titles:
        return True
    if len(titles) < 2 or not all(title.isdigit() for title in titles):
        return False
    lowest = min(map(int, titles))
    words = [cell for cell in first if not is_number(cell)]
    if sorted(map(int, titles)) != list(range(lowest, lowest + len(titles))):
        return False
    if words:
        return any(_STATE_TITLE.fullmatch(word) for word in words) or (_counts_from_0(titles) and _is_word(words[0]))
    if not _counts_from_0(titles):
        return False
    if given.observation_space is not None:
        return len(rows) == StateIndex(given.observation_space).states + 1
    if all(cell.isdigit() for cell in first) and not any(cell.isdigit() for row in rows[1:] for cell in row.cells):
        return True
    raise Ambiguous(
        f"line {rows[0].line} is {listed(first, 6)}, which may be a header or the first state's Q-values",
        {
            "it is a header": {"observation_space": f"Discrete({len(rows) - 1})"},
            "it is a state's": {"observation_space": f"Discrete({len(rows)})"},
        },
    )


def _is_word(cell: str) -> bool:
    return cell[:1].isalpha() and cell.lower() not in ("true", "false", "nan", "inf")


def _column_order(header: list[str], rows: list[_Row]) -> list[int]:
    """The state's columns, then any that is the action, then the values. A last column of remarks is left out."""
    columns = list(range(len(header)))
    labels = [i for i in columns if _names_state(header[i])]
    actions = [i for i in columns if header[i].lower() == "action"]
    while columns[2:] and columns[-1] not in labels + actions and any(_column(rows, columns[-1])):
        if any(map(is_number, _column(rows, columns[-1]))):
            break
        columns.pop()
    if labels and labels[-1] == columns[-1]:  # the state comes after the values
        return labels + actions + [i for i in columns if i not in labels + actions]
    if actions and actions[0] == columns[-1]:
        return [*columns[:-2], columns[-1], columns[-2]]
    return columns


def _key_columns(header: list[str] | None, rows: list[_Row], given: ImportOptions) -> int:
    """How many of the first columns say which state a row is for."""
    width = len(rows[0].cells)
    titled = next((i for i, title in enumerate(header or ()) if not _STATE_TITLE.fullmatch(title)), 0)
    if isinstance(given.action_space, Discrete):
        keys = width - given.action_space.n
        parts = len(StateIndex(given.observation_space).counts) if given.observation_space else 1
        most = titled if header and _counts_from_0(header[titled:]) else max(titled, parts + 1)
        if not titled <= keys <= most:
            raise InvalidInput(
                f"the table has {width - titled} columns of Q-values, but there are {given.action_space.n} actions:"
                " it needs a row for each state, and a column for each action"
            )
        return keys
    if titled or not any(map(is_number, _column(rows, 0))):
        return titled or 1
    column = [_COUNTED.fullmatch(cell) for cell in _column(rows, 0)]
    distinct = len(rows) > 2 and all(column) and len(set(_column(rows, 0))) == len(rows)
    if distinct and not (header and header[0] == "0"):
        raise Ambiguous(
            "the first column holds whole numbers that all differ, which may be states or Q-values",
            {
                "they are states": {"action_space": f"Discrete({width - 1})"},
                "they are Q-values": {"action_space": f"Discrete({width})"},
            },
        )
    return 0


def _values(rows: list[_Row], keys: int, delimiter: str) -> Array:
    if delimiter in ", ":  # plain numbers, as programs write them, are read much faster
        with contextlib.suppress(ValueError):
            if np.isfinite(values := np.array([row.cells[keys:] for row in rows], np.float64)).all():
                return values
    cells = [(row.line, cell) for row in rows for cell in row.cells[keys:]]
    return np.reshape(read_numbers(cells, delimiter, "Q-value"), (len(rows), -1))


def _action_order(titles: Sequence[str], given: ImportOptions) -> Array:
    """Columns go by their titles if those are the actions' numbers or names, and otherwise as they stand."""
    numbers = [action_number(_whole(title), given) for title in titles]
    known = [number for number in numbers if number is not None]
    if len(set(known)) < len(known):
        raise InvalidInput(f"the header names an action twice: {listed([brief(title) for title in titles])}")
    if len(known) == len(titles):
        return np.argsort(known)
    first = given.action_space.start if isinstance(given.action_space, Discrete) else 0
    if any(number not in (None, place) for place, number in enumerate(numbers, first)):
        raise InvalidInput(
            f"the header has its actions out of order, and {brief(titles[numbers.index(None)])} is none of them:"
            " title each column with an action's number, or with the environment's name for it"
        )
    return np.arange(len(titles))


def _column(rows: list[_Row], i: int) -> list[str]:
    return [row.cells[i] for row in rows]


def _counts_from_0(cells: list[str]) -> bool:
    return [_whole(cell) for cell in cells] == [str(i) for i in range(len(cells))]


def _whole(cell: str) -> str:
    """A spreadsheet may give a whole number decimals."""
    match = _COUNTED.fullmatch(cell)
    return match[1] if match else cell
