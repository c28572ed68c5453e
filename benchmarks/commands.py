"""How long commands take from start to end: --help, the demo, and a sweep on one worker and on two."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.targets import report

ACTSERVE = Path(sys.executable).with_name("actserve")
SWEEP = """
algorithm = "a2c"
env = "CartPole-v1"
seeds = 6

[search]
learning_rate = [0.001, 0.003]
discount = [0.98, 0.99]
"""


def seconds(*command):
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "sweep.toml").write_text(SWEEP)
        began = time.perf_counter()
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - began


def main():
    python = statistics.median(seconds(sys.executable, "-c", "") for _ in range(11))
    help_ = statistics.median(seconds(ACTSERVE, "--help") for _ in range(11))
    report("actserve --help", f"{help_:.2f} s, beside {python:.2f} s for Python alone", "under 0.3 s", help_ < 0.3)
    demo = statistics.median(seconds(ACTSERVE, "demo") for _ in range(3))
    report("actserve demo", f"{demo:.1f} s", "under 30 s", demo < 30)
    one, two = (seconds(ACTSERVE, "sweep", "sweep.toml", f"--workers={count}") for count in (1, 2))
    report("24 trials", f"{one:.1f} s on one worker, {two:.1f} s on two: {one / two:.2f}x", "1.7x", one >= 1.7 * two)


if __name__ == "__main__":
    main()
