"""What the log's files hold. Every file of a policy has the same columns, which docs/decision-log.md explains."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from secrets import token_hex
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from actserve_policy.actions import unclipped_space
from actserve_policy.decisions.columns import MASK_TYPE, column_type
from actserve_policy.decisions.keys import Kind, LogFile
from actserve_policy.errors import BrokenBundle, TooNew
from actserve_policy.spaces import Array, Space
from actserve_policy.wire_spaces import space_from_json, space_to_json

FORMAT = 2
"""Format 1 has no merged files and no erasures, no imports, no `reward_id`, and its seeds are unsigned integers."""
ADDED_COLUMNS: dict[Kind, dict[str, pa.DataType]] = {
    "decisions": {},
    "rewards": {"reward_id": pa.string(), "imported": pa.bool_()},
}
"""Those that format 1 lacks, and that are read from it as nulls."""
IMPORTED_VERSION = 0
"""The `version` of an imported decision."""
ORIGIN_COLUMN: dict[Kind, str] = {"decisions": "version", "rewards": "imported"}
"""The one that `is_imported` needs."""
TIME_TYPE = pa.timestamp("us", "UTC")
METADATA = b"actserve"
SOURCES = b"actserve.replaces"
_STORED_SEED = pa.decimal128(20)  # BigQuery refuses an unsigned integer of 2^63 or more
_RARELY_REPEATED = "seed", "log_prob", "state", "observation"
_ZEROS = "version", "step", "seed", "release", "live_version", "canary_version", "canary_percent"
_DEFAULTS = dict.fromkeys(_ZEROS, 0) | dict.fromkeys(("sampled", "evaluation", "terminated", "truncated"), False)
"""Where they do not apply, these are not null: pandas would read such integers as floats, and round the seeds."""


def decision_schema(observation_space: Space, action_space: Space) -> pa.Schema:
    columns = {
        "time": TIME_TYPE,
        "policy": pa.string(),
        "version": pa.int64(),
        "episode_id": pa.string(),
        "step": pa.int64(),
        "episode_key": pa.string(),
        "observation": column_type(observation_space),
        "mask": MASK_TYPE,
        "action": column_type(action_space),
        "action_name": pa.string(),
        "log_prob": pa.float64(),
        "unclipped_action": column_type(unclipped_space(action_space)),
        "sampled": pa.bool_(),
        "seed": pa.uint64(),
        "epsilon": pa.float64(),
        "state": pa.binary(),
        "digest": pa.string(),
        "chosen_by": pa.string(),
        "release": pa.int64(),
        "live_version": pa.int64(),
        "canary_version": pa.int64(),
        "canary_percent": pa.float64(),
        "evaluation": pa.bool_(),
    }
    return _schema(columns, observation_space, action_space)


def reward_schema(observation_space: Space, action_space: Space) -> pa.Schema:
    columns = {
        "time": TIME_TYPE,
        "policy": pa.string(),
        "episode_id": pa.string(),
        "step": pa.int64(),
        "reward": pa.float64(),
        "terminated": pa.bool_(),
        "truncated": pa.bool_(),
        "observation": column_type(observation_space),
        "reward_id": pa.string(),
        "imported": pa.bool_(),
    }
    return _schema(columns, observation_space, action_space)


def _schema(columns: dict[str, pa.DataType], observation_space: Space, action_space: Space) -> pa.Schema:
    fields = [pa.field(name, kind, nullable=name not in _DEFAULTS) for name, kind in columns.items()]
    return pa.schema(fields, metadata_of(observation_space, action_space))


def metadata_of(observation_space: Space, action_space: Space) -> dict[bytes, bytes]:
    spaces = {"observation_space": space_to_json(observation_space), "action_space": space_to_json(action_space)}
    return {METADATA: json.dumps({"format": FORMAT} | spaces, separators=(",", ":")).encode()}


def spaces_of(name: str, metadata: Mapping[bytes, bytes] | None) -> tuple[Space, Space]:
    """The observation and action spaces in a file's key-value metadata, after a check of its format."""
    try:
        fields = json.loads((metadata or {})[METADATA])
        if fields["format"] > FORMAT:
            raise TooNew(f"{name} has format {fields['format']}, but this actserve reads up to {FORMAT}: upgrade it")
        return space_from_json(fields["observation_space"]), space_from_json(fields["action_space"])
    except (KeyError, TypeError, ValueError):
        raise BrokenBundle(f"{name} is not a file of a decision log") from None


def table_of(schema: pa.Schema, rows: int, **columns: Any) -> pa.Table:
    """Each column is an array, a list, or one value for all rows. One that is left out is 0, false or null."""
    if unknown := columns.keys() - set(schema.names):
        raise KeyError(min(unknown))
    return pa.Table.from_arrays([_column(field, columns.get(field.name), rows) for field in schema], schema=schema)


def _column(field: pa.Field, values: Any, rows: int) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, list | tuple | np.ndarray):
        return pa.array(values, field.type)
    values = _DEFAULTS.get(field.name) if values is None else values
    return pa.nulls(rows, field.type) if values is None else pa.repeat(pa.scalar(values, field.type), rows)


def is_imported(table: pa.Table) -> Array:
    """For each decision or reward, whether it came from a file and not from a server."""
    is_decision = "version" in table.column_names
    column = pc.equal(table["version"], IMPORTED_VERSION) if is_decision else table["imported"].is_valid()
    imported: Array = column.to_numpy()
    return imported


def without_imported(table: pa.Table) -> pa.Table:
    imported = is_imported(table)
    return table.filter(~imported) if imported.any() else table


def encode(table: pa.Table, sources: bytes | None = None) -> bytes:
    """A Parquet file. Light traffic makes many small ones, so the footer holds no more than readers use."""
    table = _with_seeds_as(table, _STORED_SEED)
    for index, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type):
            table = table.set_column(index, table.field(index), _without_unused_texts(column))
    sink = pa.BufferOutputStream()
    repeating = [name for name in table.column_names if name not in _RARELY_REPEATED]
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        compression_level=-1,  # higher ones spend most of their time on floats, and gain a tenth
        use_dictionary=repeating,
        write_statistics=["time", "episode_id"],
        write_page_checksum=True,
        write_batch_size=2**15,
        store_schema=False,
    ) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(table.schema.metadata | ({SOURCES: sources} if sources else {}))
    data: bytes = sink.getvalue().to_pybytes()
    return data


def with_integer_seeds(table: pa.Table) -> pa.Table:
    return _with_seeds_as(table, pa.uint64())


def _with_seeds_as(table: pa.Table, kind: pa.DataType) -> pa.Table:
    index = table.schema.get_field_index("seed")
    return table if index < 0 else table.set_column(index, table.field(index).with_type(kind), table["seed"].cast(kind))


def _without_unused_texts(column: pa.ChunkedArray) -> pa.Array:
    """Parquet stores a dictionary whole, which would leak the keys and ids of rows that were erased or not kept."""
    coded = column.combine_chunks()
    used = coded.indices.unique().drop_null()
    return pa.DictionaryArray.from_arrays(pc.index_in(coded.indices, used), coded.dictionary.take(used))


class FileNamer:
    """Names one writer's files. `blobs.create(namer.next(policy, kind).key, encode(table))` stores a table."""

    def __init__(self) -> None:
        self._writer = token_hex(6)
        self._counts: Counter[tuple[str, Kind]] = Counter()

    def next(self, policy: str, kind: Kind, time: datetime | None = None) -> LogFile:
        sequence = self._counts[policy, kind]
        self._counts[policy, kind] += 1
        return LogFile(time or datetime.now(UTC), writer=self._writer, sequence=sequence, policy=policy, kind=kind)
