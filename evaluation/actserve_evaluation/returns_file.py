"""Returns from elsewhere, in a CSV file: by version and seed from a simulator, or by episode from real traffic."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actserve_evaluation.comparison import Comparison, judge
from actserve_evaluation.margins import Margin
from actserve_evaluation.spreadsheets import Sheet, open_sheet, read_numbers
from actserve_policy.errors import InvalidInput, brief, listed

_WHOLE = re.compile(r"v?0*([0-9]{1,20})([.,]0+)?")
_ESCAPE = re.compile(r"^'(?=[-+=@])")
"""What `actserve decisions --csv` puts before an id that a spreadsheet would take for a formula."""


class _ReturnRow(NamedTuple):
    line: int
    version: str
    seed: str
    value: str


class EpisodeReturns(NamedTuple):
    by_episode: dict[str, float]
    conditions: dict[str, str]
    """Which file they came from, for a release's evidence."""


def compare_file(path: Path, candidate: str, baseline: str, margin: Margin = None) -> Comparison:
    """The verdict on two of the file's versions. `NAME@V` also finds the rows whose version is just V."""
    with open_sheet(path, ("version", "seed", "return")) as sheet:
        first, second = _pair([_ReturnRow(line, *cells) for line, cells in sheet.rows], candidate, baseline)
        cells = [(row.line, row.value) for row in first + second]
        returns = np.reshape(read_numbers(cells, sheet.delimiter, "return"), (2, -1))
        comparison = judge((candidate, baseline), returns[0], returns[1], margin)
    return replace(comparison, conditions=_conditions(path, sheet))


def read_episode_returns(path: Path) -> EpisodeReturns:
    """An episode whose return is empty has not finished."""
    with open_sheet(path, ("episode", "return"), {"episode_id": "episode", "episode id": "episode"}) as sheet:
        rows = [(line, _ESCAPE.sub("", episode), value) for line, (episode, value) in sheet.rows if value]
        if not rows:
            raise InvalidInput("there is no return below the header")
        values = read_numbers([(line, value) for line, _, value in rows], sheet.delimiter, "return")
        returns: dict[str, float] = {}
        for (line, episode, _), value in zip(rows, values, strict=True):
            if returns.setdefault(episode, value) != value:
                first = next(row[0] for row in rows if row[1] == episode)
                raise InvalidInput(f"lines {first} and {line} give the episode {brief(episode)} different returns")
    return EpisodeReturns(returns, _conditions(path, sheet))


def _conditions(path: Path, sheet: Sheet) -> dict[str, str]:
    return {"returns_file": path.name, "sha256": sheet.sha256}


def _version_key(label: str) -> str:
    folded = label.casefold()
    whole = _WHOLE.fullmatch(folded)
    return whole[1] if whole else folded


def _pair(rows: list[_ReturnRow], candidate: str, baseline: str) -> tuple[list[_ReturnRow], list[_ReturnRow]]:
    """Each side's rows, in the same order of seeds.

    A seed that one side lacks is an error: its run may have crashed.
    """
    versions: dict[str, list[_ReturnRow]] = {}
    for row in rows:
        versions.setdefault(_version_key(row.version), []).append(row)
    first, second = (_by_seed(versions, label) for label in (candidate, baseline))
    if first == second:
        raise InvalidInput(f"{candidate} and {baseline} name the same rows")
    for label, own, other in ((candidate, first, second), (baseline, second, first)):
        if missing := [brief(seed) for seed in other if seed not in own]:
            raise InvalidInput(f"{label} has no return for the seeds {listed(missing, 5)}; both need the same seeds")
    seeds = sorted(first)
    return [first[seed] for seed in seeds], [second[seed] for seed in seeds]


def _by_seed(versions: dict[str, list[_ReturnRow]], label: str) -> dict[str, _ReturnRow]:
    keys = {_version_key(label), _version_key(label.rpartition("@")[2])} & versions.keys()
    if not keys:
        found = listed([brief(rows[0].version) for rows in versions.values()])
        raise InvalidInput(f"there are no rows for {label}; the versions are {found}")
    found_rows: dict[str, _ReturnRow] = {}
    for row in sorted(row for key in keys for row in versions[key]):
        if not row.seed:
            raise InvalidInput(f"line {row.line} has no seed")
        # A seed only pairs rows, so its text will do, however the column is formatted.
        earlier = found_rows.setdefault(row.seed, row)
        if earlier is not row:
            raise InvalidInput(f"lines {earlier.line} and {row.line} both give {label} the seed {brief(row.seed)}")
    return found_rows
