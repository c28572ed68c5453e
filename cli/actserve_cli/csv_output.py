"""CSV on stdout, in which users' text stays text when a spreadsheet opens it."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping

from actserve_cli.terminal import one_line

# A spreadsheet runs a cell that starts like a formula, also after a semicolon if that is its separator.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-+=@])")


def print_csv(rows: Iterable[Mapping[str, object]]) -> int:
    """The first row's keys are the header. Returns the number of rows."""
    writer, count = csv.writer(sys.stdout, lineterminator="\n"), 0
    for count, row in enumerate(rows, 1):
        if count == 1:
            writer.writerow(map(_cell, row))
        writer.writerow(map(_cell, row.values()))
    return count


def _cell(value: object) -> object:
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", one_line(value))
    if isinstance(value, bool):
        return "true" if value else "false"
    return _cell(json.dumps(value)) if isinstance(value, dict | list | tuple) else value
