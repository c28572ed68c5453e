"""The peak memory of an `actserve` command."""

import subprocess
import sys
import tempfile

from benchmarks.figures import report

# getrusage would not do: its peak carries over from the process that starts this one.
PRINT_PEAK = r"""
import re
print(int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1]) / 1024)
"""
"""For the end of a program. It prints MiB."""
_COMMAND = "import sys; from actserve_cli.main import main; assert main(sys.argv[1:]) == 0"


def peak_mib(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _COMMAND + PRINT_PEAK, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return float(done.stdout.split()[-1])


def report_longer_training(what, *arguments, length):
    """`arguments` are those of `actserve train`, and end with the option that takes the run's length."""
    peak_mib("train", *arguments, length)  # a first run may compile code or trace a graph, which later runs reuse
    short, long = (peak_mib("train", *arguments, count) for count in (length, 10 * length))
    report(what, f"{short:.0f} MiB, and {long:.0f} MiB when ten times longer")
