"""A Q-table of a million states: importing it, loading it beside a busy thread, and answering beside a small one."""

import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np

from actserve_client import Client
from actserve_policy import load
from benchmarks.figures import report
from tests.servers import Server

STATES = 1_000_000
SMALL = 48
ACTIONS = 4
CALLS = 20_000
ROUNDS = 15


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def import_file(file, name, *options):
    command = [sys.executable, "-m", "actserve_cli", "import", file.name, "--name", name, *options]
    return seconds(lambda: subprocess.run(command, cwd=file.parent, check=True, stdout=subprocess.DEVNULL))


def longest_stall(work):
    """How long `work`, on another thread, keeps this one from waking."""
    thread = threading.Thread(target=work)
    stalls = []
    last = time.perf_counter()
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        stalls.append(-last + (last := time.perf_counter()))
    return max(stalls)


def peak_bytes(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def compare_answers(where, large, small, calls, rng):
    def microseconds_a_call(policy):
        states = rng.integers(policy.info.observation_space.n, size=calls).tolist()
        return seconds(lambda: [policy.predict(state).action for state in states]) / calls * 1e6

    slow, fast = np.median([[microseconds_a_call(large), microseconds_a_call(small)] for _ in range(ROUNDS)], axis=0)
    figure = f"{slow:.2f} us for {STATES:,} states and {fast:.2f} us for {SMALL}, {slow / fast:.2f}x"
    report(f"predict {where}", figure)


def main(folder):
    rng = np.random.default_rng(0)
    table = rng.normal(size=(STATES, ACTIONS))
    np.save(folder / "large.npy", table)
    np.save(folder / "small.npy", table[:SMALL])
    keyed = {str(divmod(state, 1000)): row for state, row in enumerate(table.tolist())}
    (folder / "keyed.json").write_text(json.dumps(keyed))
    del keyed
    import_file(folder / "small.npy", "small")
    report("import from .npy", f"{import_file(folder / 'large.npy', 'large'):.1f} s")
    took = import_file(folder / "keyed.json", "keyed", "--observation-space", "MultiDiscrete([1000, 1000])")
    report("import from JSON keyed by state", f"{took:.1f} s")

    bundle = folder / "models/large/1"
    file = bundle / "q_table.json"
    loaders = {
        "actserve": lambda: load(bundle),
        "json + numpy": lambda: np.array(json.loads(file.read_bytes())["q_values"]),
    }
    for name, loader in loaders.items():
        took = statistics.median(seconds(loader) for _ in range(3))
        report(f"{name}: load", f"{took:.2f} s")
        report(f"{name}: longest stall of another thread", f"{longest_stall(loader) * 1e3:.0f} ms")
        report(f"{name}: peak memory", f"{peak_bytes(loader) / 1e6:.0f} MB")
    report("the file, and the table in memory", f"{file.stat().st_size / 1e6:.0f} MB, {table.nbytes / 1e6:.0f} MB")

    large = load(bundle)
    small = load(folder / "models/small")
    assert np.array_equal(large.model.q_values, table)
    assert np.array_equal(load(folder / "models/keyed").model.q_values, table)
    compare_answers("in process", large, small, CALLS, rng)
    with Server(folder / "models") as server, Client(server.address) as client:
        compare_answers("through a server", client.policy("large"), client.policy("small"), 300, rng)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
