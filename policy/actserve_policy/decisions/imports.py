"""What was imported into a log: `NAME/imports/`, with one record for each file, which is stored before its rows."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.description import AS_SPACE, Record
from actserve_policy.errors import InvalidInput
from actserve_policy.records import MAX_RECORD_BYTES, parse_record
from actserve_policy.spaces import Space

FORMAT = 1
_RECORD = re.compile(r"[0-9]{6}\.json")


class Layout(Record):
    """How a file's columns make observations and actions. Each import goes on with that of the one before."""

    observation_space: Annotated[Space, *AS_SPACE]
    action_space: Annotated[Space, *AS_SPACE]
    observation_columns: tuple[str, ...] = ()
    """In the order of the space's elements. Empty if the values did not come from columns."""
    action_columns: tuple[str, ...] = ()
    observation_names: tuple[str, ...] = ()
    action_names: tuple[str, ...] = ()
    categories: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """By column, the text that each number stands for, from 0."""


class Import(Record):
    format: int = FORMAT
    file: str
    digest: str
    """The SHA-256 of the file, which its decisions have as their `digest`."""
    time: AwareDatetime
    columns: dict[str, Any]
    """The options that chose its columns."""
    rows: int
    rows_hash: str
    """Of the values in its rows, by which a later file is known to begin with the same ones."""
    layout: Layout


def imports_of(log: DecisionLog) -> list[Import]:
    """Oldest first."""
    folder = _folder(log)
    keys = [folder + entry for entry in log.blobs.walk(folder) if _RECORD.fullmatch(entry)]
    return [parse_record(key, log.blobs.get(key, MAX_RECORD_BYTES), Import, FORMAT) for key in keys]


def add_import(log: DecisionLog, earlier: Sequence[Import], record: Import) -> None:
    """Fails if another import has begun since the `earlier` ones were read, as it may number categories otherwise."""
    key = f"{_folder(log)}{len(earlier) + 1:06}.json"
    if not log.blobs.create(key, record.model_dump_json().encode() + b"\n"):
        raise InvalidInput(f"another import into {log.name} began meanwhile. Nothing was added: run this one again")


def names_of(log: DecisionLog) -> dict[str, Any]:
    """The fields of a `Description` that tell callers what the imported numbers mean."""
    imports = imports_of(log)
    return imports[-1].layout.model_dump(include={"observation_names", "action_names", "categories"}) if imports else {}


def _folder(log: DecisionLog) -> str:
    return f"{log.name}/imports/"
