"""A canary judged on logged traffic: how often the verdict is wrong, and its time and memory beside DuckDB's.

Run as `python -m benchmarks.traffic [verdicts | shops | SHAPE]...`. With no part named, it runs them all.
"""

import json
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.comparison import PASSING
from actserve_policy.spaces import Discrete
from benchmarks.figures import report
from benchmarks.memory import PRINT_PEAK
from tests.bundles import FOUR_FLOATS
from tests.canaries import TRAFFIC, ever
from tests.logs import START, LogWriter
from tests.shops import NO_RULES, SHOPS, WEEK

SHAPES = {
    "busy": (10_000_000, 100, 10_000),
    "one-step": (10_000_000, 1, 10_000),
    "small-files": (10_000_000, 20, 500),
    "small": (100_000, 100, 1_000),
}
"""Decisions in all, in an episode, and in a file."""

_OURS = """
import sys
from actserve_cli.main import main
main(["compare", "shop@2", "shop@1", "--decisions", sys.argv[1], "--json"])
"""
# It counts a retry once and scores only whole episodes too, but gives just the two means.
_DUCKDB = """
import duckdb, json, sys
duckdb.sql(f"SET temp_directory = '{sys.argv[1]}/spilled'; SET enable_progress_bar = false")
means = duckdb.sql(f'''
WITH decided AS (
    SELECT episode_id, min(version) AS version, count(DISTINCT step) AS steps
    FROM '{sys.argv[1]}/shop/decisions/*/*.parquet' WHERE NOT evaluation GROUP BY episode_id
    HAVING min(version) = max(version) AND arg_min(chosen_by, step) = 'draw'
), firsts AS (
    SELECT episode_id, step, arg_min(reward, time) AS reward, arg_min(terminated OR truncated, time) AS ends
    FROM '{sys.argv[1]}/shop/rewards/*/*.parquet' GROUP BY episode_id, step
), earned AS (
    SELECT episode_id, sum(reward) AS total, count(*) AS steps, min(step) FILTER (ends) AS last FROM firsts GROUP BY 1
)
SELECT avg(total) FROM decided JOIN earned USING (episode_id, steps) WHERE steps = last + 1
GROUP BY version ORDER BY version''').fetchall()
print(json.dumps({"baseline_mean": means[0][0], "candidate_mean": means[1][0]}))
"""


def verdicts():
    """300 canaries of 4,000 episodes, each looked at 50 times."""
    for name, traffic in TRAFFIC.items():
        equal = traffic.verdicts(0)
        worse = traffic.verdicts(2 * traffic.margin)
        better = traffic.verdicts(-3 * traffic.tenth, looks=1)
        print(
            f"{name}: an equal canary is ever better in {ever(equal, 'better'):.1%} and passes in"
            f" {ever(equal, *PASSING):.1%}; two margins worse ever passes in {ever(worse, *PASSING):.1%};"
            f" 0.3 deviations better passes at the end in {ever(better, *PASSING):.1%}",
            flush=True,
        )


def shops():
    """200 canaries for each figure, looked at from their first decision on, ever more rarely."""
    for name, shop in SHOPS.items():
        figures = [f"10% worse passes in {shop.pass_rate(0.9, NO_RULES):.1%} with no rules"]
        if shop.rules != NO_RULES:
            figures.append(f"and {shop.pass_rate(0.9, shop.rules):.1%} with the right ones")
        figures.append(f"10% better passes in {shop.pass_rate(1.1, shop.rules):.1%} by {shop.decisions:,} decisions")
        report(name, ", ".join(figures))
    behind = SHOPS["10,000 ± 5"].pass_rate(1 - 5 / 10_000, NO_RULES)
    report("10,000 ± 5", f"a deviation worse passes in {behind:.1%}")
    for name in "clicks at 30%", "clicks at 30%, with each outcome reported", "refunds":
        never, midway = (SHOPS[name].passes_with_a_dead_feed(dead_from) for dead_from in (0, WEEK / 2))
        report(name, f"{never} pass if no reward ever comes, and {midway} after rewards stop in mid-week")


def write_log(folder, decisions, length, file_rows):
    """A file of each kind a second, with ids of 32 characters. Episodes run side by side, and some share a key."""
    writer = LogWriter(folder, spaces=(FOUR_FLOATS, Discrete(2)))
    rng = np.random.default_rng(0)
    side_by_side = 500
    for writer.now, first in enumerate(range(0, decisions, file_rows), 1):
        row = np.arange(first, first + file_rows)
        episode = row // (side_by_side * length) * side_by_side + row % side_by_side
        step = row // side_by_side % length
        key = episode // 3
        canary = (key * 2654435761 % 100) < 30
        times = int(START.timestamp() * 1e6) + row * 10**6 // file_rows
        both = {"time": times, "episode_id": _ids(episode), "step": step}
        writer.write(
            "decisions",
            file_rows,
            **both,
            version=1 + canary,
            digest=pa.array(["1" * 64, "2" * 64]).take(canary.astype(int)),
            episode_key=_ids(key),
            observation=rng.normal(size=(file_rows, 4)),
            action=rng.integers(0, 2, file_rows),
            log_prob=-rng.random(file_rows),
            chosen_by="draw",
            release=2,
            live_version=1,
            canary_version=2,
            canary_percent=30.0,
        )
        rewards = rng.normal(1, 1, file_rows) + 0.05 * canary
        writer.write("rewards", file_rows, **both, reward=rewards, terminated=step == length - 1)


def _ids(numbers):
    scrambled = pa.array(numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return pc.utf8_lpad(scrambled.cast(pa.string()), 32, "e")


def measured(program, folder):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", program + PRINT_PEAK, folder], check=True, stdout=subprocess.PIPE)
    result, peak = done.stdout.splitlines()
    means = [json.loads(result)[f"{side}_mean"] for side in ("candidate", "baseline")]
    return means, f"{time.perf_counter() - start:.1f} s and {float(peak):.0f} MiB"


def compare(shape, folder):
    means, ours = measured(_OURS, folder)
    expected, peer = measured(_DUCKDB, folder)
    assert np.allclose(means, expected, rtol=1e-9), (means, expected)
    decisions, length, file_rows = SHAPES[shape]
    files = 2 * decisions // file_rows
    print(f"{decisions:,} decisions, {length} to an episode, in {files:,} files: {ours}; DuckDB {peer}", flush=True)


def main():
    for part in sys.argv[1:] or [*SHAPES, "verdicts", "shops"]:
        if part == "verdicts":
            verdicts()
        elif part == "shops":
            shops()
        else:
            with tempfile.TemporaryDirectory() as folder:
                write_log(folder, *SHAPES[part])
                compare(part, folder)


if __name__ == "__main__":
    main()
