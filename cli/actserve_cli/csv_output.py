"""CSV on stdout, in which users' text stays text when a spreadsheet opens it."""

import csv
import json
import re
import sys
from collections.abc import Mapping, Sequence

from actserve_cli.terminal import one_line

# A spreadsheet runs a cell that starts like a formula, also after a semicolon if that is its separator.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-+=@])")


def print_csv(rows: Sequence[Mapping[str, object]]) -> None:
    """The first row's keys are the header."""
    lines = [rows[0], *(row.values() for row in rows)]
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(cell, line) for line in lines)


def cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", one_line(value))
    if isinstance(value, bool):
        return "true" if value else "false"
    return cell(json.dumps(value)) if isinstance(value, dict | list | tuple) else value
