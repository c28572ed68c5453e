"""The memory and CPU time of importing a large file, and of an estimate on it.

python -m benchmarks.history [ROWS]
"""

import contextlib
import os
import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from actserve_policy import Store
from actserve_policy.decisions.reading import DecisionLog
from benchmarks.figures import report
from tests.bundles import network_bundle
from tests.commands import ACTSERVE, environment

COLUMNS = "--observation age basket country --action offer --reward sale --probability p --key customer --time time"
_ROWS_AT_ONCE = 100_000


def tables(rows):
    rng = np.random.default_rng(0)
    for start in range(0, rows, _ROWS_AT_ONCE):
        numbers = np.arange(start, min(start + _ROWS_AT_ONCE, rows))
        count = len(numbers)
        yield pa.table(
            {
                "time": pa.array(1_700_000_000 + 3 * numbers, pa.timestamp("s")),
                "visit": numbers // 4,
                "customer": rng.integers(rows // 5 + 1, size=count),
                "age": rng.integers(18, 90, count),
                "basket": rng.lognormal(3, 1, count).round(2),
                "country": pa.array(["de", "es", "fr", "it"]).take(rng.integers(4, size=count)),
                "offer": pa.array(["banner", "coupon", "nothing"]).take(rng.integers(3, size=count)),
                "p": np.full(count, 0.333333),
                "sale": (rng.random(count) < 0.1).astype(int),
            }
        )


def write_csv(path, rows):
    _write(pyarrow.csv.CSVWriter, path, rows)


def write_parquet(path, rows):
    _write(pyarrow.parquet.ParquetWriter, path, rows)


def _write(writer_class, path, rows):
    with writer_class(path, next(tables(1)).schema) as writer:
        for table in tables(rows):
            writer.write_table(table)


def measure(what, line):
    process = subprocess.Popen([*ACTSERVE, *line.split()], env=environment(), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, line
    report(what, f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB, {usage.ru_utime + usage.ru_stime:.0f} CPU seconds")


def main(rows=10_000_000):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_csv("history.csv", rows)
        measure(f"importing {rows:,} rows of CSV", f"log import history.csv --decisions log --name p {COLUMNS}")
        measure("the same file again", f"log import history.csv --decisions log --name p {COLUMNS}")
        Store("models").publish("p", network_bundle(*DecisionLog("log", "p").spaces))
        measure("an estimate on that log", "estimate p --decisions log --by country")
        write_parquet("history.parquet", rows)
        in_episodes = f"log import history.parquet --decisions log --name q {COLUMNS} --episode visit"
        measure("importing them from Parquet, in episodes of four", in_episodes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
