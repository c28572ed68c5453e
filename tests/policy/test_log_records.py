"""The decision log's files, as pyarrow, DuckDB and pandas read them."""

from datetime import UTC, datetime, timedelta, timezone

import duckdb
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actserve_policy.decisions.columns import from_column, masks_from_column, masks_to_column, to_column
from actserve_policy.decisions.keys import LogFile, parse_hour
from actserve_policy.decisions.records import (
    FileNamer,
    decision_schema,
    encode,
    spaces_of,
    table_of,
    with_integer_seeds,
)
from actserve_policy.errors import BrokenBundle, TooNew
from actserve_policy.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple, leaves
from actserve_policy.store.blobs import open_blobs

SPACES = [
    Discrete(5, -2),
    Box.of(-9, 9, ()),
    Box.of(0, 255, (2, 3), np.uint8),
    Box.of(0, 255, (20, 20, 3), np.uint8),
    Box.of(-9, 9, (3,), np.float16),
    Box.of(0, 1, (2,), bool),
    MultiDiscrete((2,), (3, 3), (0, 0), np.dtype(np.int8)),
    Dict({"z": MultiBinary((3,)), "a.b": Tuple((Discrete(3), Box.of(-9, 9, (2,), np.float64)))}),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_leaves_come_back_from_a_file_as_they_were(space):
    rng = np.random.default_rng(0)
    given = [(rng.random((6, *leaf.shape)) * 2).astype(leaf.dtype) for _, leaf in leaves(space)]
    table = table_of(decision_schema(space, Discrete(2)), 6, observation=to_column(space, given))
    file = pq.ParquetFile(pa.BufferReader(encode(table)))
    assert spaces_of("it", file.metadata.metadata) == (space, Discrete(2))
    assert with_integer_seeds(file.read()).schema.equals(table.schema)
    for before, after in zip(given, from_column(space, file.read()["observation"][2:]), strict=True):
        np.testing.assert_array_equal(after, before[2:], strict=True)


def test_a_row_without_a_mask_allows_every_action():
    column = masks_to_column(np.array([[True, False], [False, True]])).take([0, None, 1])
    assert masks_from_column(column).tolist() == [[True, False], [True, True], [False, True]]
    assert masks_from_column(column[1:2]) is None


def test_files_of_two_versions_are_one_table_in_duckdb_and_pandas(tmp_path):
    """One has masks and a seed and the other neither, and they take the entries in different orders."""
    stock = Box.of(0, 9, (2,))
    day = Discrete(7)
    blobs = open_blobs(tmp_path)
    namer = FileNamer()
    first = Dict({"stock": stock, "day": day})
    second = Dict({"day": day, "stock": stock})
    files = [
        (first, [[[1, 2]], [3]], {"version": 1}),
        (second, [[4], [[5, 6]]], {"version": 2, "seed": 2**64 - 1, "mask": [[True, False]]}),
    ]
    for space, parts, columns in files:
        table = table_of(decision_schema(space, Discrete(2)), 1, observation=to_column(space, parts), **columns)
        blobs.create(namer.next("shop", "decisions").key, encode(table))

    query = f"select observation.day, observation.stock, mask from '{tmp_path}/shop/decisions/*/*.parquet' order by 1"
    assert duckdb.sql(query).fetchall() == [(3, [1, 2], None), (4, [5, 6], [True, False])]
    frame = pandas.read_parquet(tmp_path / "shop" / "decisions")
    assert frame.seed.tolist() == [0, 2**64 - 1]
    stored = pq.ParquetFile(next(tmp_path.rglob("*.parquet"))).schema
    assert not [column.name for column in stored if "UINT_64" in str(column.converted_type)]  # BigQuery has none
    assert [observation["day"] for observation in frame.observation] == [3, 4]


def test_a_key_is_in_utc_and_names_its_file():
    file = LogFile(datetime(2027, 3, 1, 0, 30, 5, 120, timezone(timedelta(hours=1))), "ab12", 7, "shop", "rewards")
    assert file.key == "shop/rewards/2027-02-28T23/20270228T233005.000120Z-ab12-000007.parquet"
    assert LogFile.parse("shop", "rewards", file.key.rpartition("/")[2]) == file
    assert parse_hour("2027-02-28T23/") == datetime(2027, 2, 28, 23, tzinfo=UTC)
    assert parse_hour("2027-02-30T23/") is LogFile.parse("shop", "rewards", "notes.parquet") is None


def test_a_newer_file_is_told_from_a_foreign_one():
    with pytest.raises(TooNew, match="format 99"):
        spaces_of("it", {b"actserve": b'{"format": 99}'})
    with pytest.raises(BrokenBundle, match="not a file of a decision log"):
        spaces_of("it", None)
