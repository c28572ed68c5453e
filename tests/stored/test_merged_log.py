"""A log in format 2, which is never edited.

Its first hour is the log of format 1 and two more episodes, merged. A merger that died has left a file of format 1
beside that. The key "gone" was erased and came again, and the erasing of one episode was cut short.
"""

import shutil
from collections import Counter
from pathlib import Path

import duckdb
import pandas
import pyarrow as pa
import pytest

from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.records import decision_schema
from actserve_policy.decisions.tidying import merge_log
from tests.policy.stored_rows import rows_read, rows_stored

SAMPLE = Path(__file__).parent / "merged-log" / "log"
FORMAT_1 = DecisionLog(Path(__file__).parent / "decision-log" / "log", "shop")
KEPT = Counter((kind, episode, 0) for kind in ("decisions", "rewards") for episode in ("merged", "unmerged"))


def whole(log, kind, columns):
    return pa.concat_tables(log.batches(kind, columns))


@pytest.mark.parametrize("merged_again", [False, True])
def test_it_holds_the_rows_of_format_1_once_and_the_later_ones_that_were_not_erased(tmp_path, merged_again):
    log = DecisionLog(shutil.copytree(SAMPLE, tmp_path / "log"), "shop")
    if merged_again:
        merge_log(log)
        assert rows_stored(log) == rows_read(FORMAT_1) + KEPT
    assert rows_read(log) - Counter([("rewards", "erased-later", 0)]) == rows_read(FORMAT_1) + KEPT
    columns = decision_schema(*log.spaces).names
    *earlier, merged, unmerged = whole(log, "decisions", columns).to_pylist()
    assert earlier == whole(FORMAT_1, "decisions", columns).to_pylist()
    assert (merged["seed"], unmerged["seed"]) == (2**64 - 2, 2**64 - 3601)
    assert {None, "sale-1", "sale-3600"} <= set(whole(log, "rewards", ["reward_id"])["reward_id"].to_pylist())


def test_duckdb_and_pandas_read_both_formats_as_one_table():
    seeds = {2**64 - 2, *whole(FORMAT_1, "decisions", ["seed"])["seed"].to_pylist()}
    assert seeds <= {
        seed for (seed,) in duckdb.sql(f"select seed from '{SAMPLE}/shop/decisions/*/*.parquet'").fetchall()
    }
    assert seeds <= set(pandas.read_parquet(SAMPLE / "shop" / "decisions").seed)
