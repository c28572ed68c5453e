"""A month of 2 decisions a second: its files once merged, what merging an hour takes, and `compare` beside DuckDB.

Run as `python -m benchmarks.merged_log [hour | month]...`. With no part named, it runs both.
"""

import subprocess
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.keys import HOUR, KINDS, LogFile, hour_of
from actserve_policy.decisions.reading import DecisionLog, in_microseconds
from actserve_policy.decisions.records import decision_schema, encode, reward_schema, table_of
from actserve_policy.decisions.sources import Sources
from actserve_policy.decisions.tidying import erase
from actserve_policy.spaces import Discrete
from benchmarks.figures import report
from benchmarks.memory import PRINT_PEAK
from benchmarks.traffic import _DUCKDB, _OURS, _ids, measured
from tests.bundles import FOUR_FLOATS
from tests.logs import START

HOURS = 31 * 24
PER_SECOND = 2
ROWS = 3600 * PER_SECOND
SPACES = FOUR_FLOATS, Discrete(2)
_MERGE = """
import sys
from actserve_cli.main import main
main(["log", "merge", "shop", "--decisions", sys.argv[1]])
"""


def tables_of_hour(number, length, rng):
    """A canary's traffic, in episodes of `length` steps, with ids and keys of 32 characters."""
    row = np.arange(number * ROWS, (number + 1) * ROWS)
    episode, step = np.divmod(row, length)
    key = episode // 3
    canary = (key * 2654435761 % 100) < 30
    times = in_microseconds(hour_of(START)) + row * 10**6 // PER_SECOND
    both = {"time": times, "policy": "shop", "episode_id": _ids(episode), "step": step}
    decisions = table_of(
        decision_schema(*SPACES),
        ROWS,
        **both,
        version=1 + canary,
        digest=pa.array(["1" * 64, "2" * 64]).take(canary.astype(int)),
        episode_key=_ids(key),
        observation=to_column(FOUR_FLOATS, [rng.normal(size=(ROWS, 4))]),
        action=rng.integers(0, 2, ROWS),
        log_prob=-rng.random(ROWS),
        sampled=True,
        seed=rng.integers(0, 2**64, ROWS, np.uint64),
        chosen_by="draw",
        release=2,
        live_version=1,
        canary_version=2,
        canary_percent=30.0,
    )
    earned = rng.normal(1, 1, ROWS) + 0.05 * canary
    rewards = table_of(reward_schema(*SPACES), ROWS, **both, reward=earned, terminated=step == length - 1)
    return zip(KINDS, (decisions, rewards), strict=True)


def files_of_hour(number, kind, rng):
    """As a server names them, one a second."""
    start = hour_of(START) + number * HOUR
    ends = (np.arange(3600) + rng.uniform(0.6, 0.9, 3600)).tolist()
    return [
        LogFile(start + timedelta(seconds=end), "0123456789ab", 3600 * number + second, "shop", kind)
        for second, end in enumerate(ends)
    ]


def size_of(folder):
    files = list(Path(folder).glob("shop/*/*/*.parquet"))
    return f"{len(files):,} files of {sum(file.stat().st_size for file in files) / 1e6:,.1f} MB"


def hour(folder):
    log = DecisionLog(folder, "shop")
    rng = np.random.default_rng(0)
    for kind, table in tables_of_hour(0, 1, rng):
        for second, file in enumerate(files_of_hour(0, kind, rng)):
            log.blobs.create(file.key, encode(table.slice(second * PER_SECOND, PER_SECOND)))
    before = size_of(folder)
    began = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", _MERGE + PRINT_PEAK, folder], check=True, stdout=subprocess.PIPE)
    cost = f"{time.perf_counter() - began:.1f} s and {float(done.stdout.splitlines()[-1]):.0f} MiB"
    report("merging an hour", f"{before} become {size_of(folder)}, in {cost}")
    assert [sum(map(len, log.batches(kind, ["time"]))) for kind in KINDS] == [ROWS, ROWS]


def month(folder):
    """Each hour is written as `hour` shows it to be merged: one file of each kind, which names 3,600 others."""
    for length in 20, 1:
        log = DecisionLog(Path(folder, str(length)), "shop")
        rng = np.random.default_rng(0)
        for number in range(HOURS):
            for kind, table in tables_of_hour(number, length, rng):
                files = files_of_hour(number, kind, rng)
                sources = Sources({file.name: PER_SECOND for file in files})
                log.blobs.create(files[-1]._replace(generation=1).key, encode(table, sources.packed()))
        report(f"{HOURS * ROWS:,} decisions, {length} to an episode", size_of(log.blobs.location))
        compare("  compare", log)
        began = time.perf_counter()
        erased = erase(log, keys=_ids(np.array([1000])).to_pylist())
        assert erased.decisions == erased.rewards == 3 * length
        report("  erasing a key", f"{time.perf_counter() - began:.1f} s")
        compare("  compare after that", log)


def compare(what, log):
    means, ours = measured(_OURS, log.blobs.location)
    expected, peer = measured(_DUCKDB, log.blobs.location)
    assert np.allclose(means, expected, rtol=1e-9), (means, expected)
    report(what, f"{ours}; DuckDB {peer}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["hour", "month"]:
        with tempfile.TemporaryDirectory() as temporary:
            {"hour": hour, "month": month}[part](temporary)
