"""How many cores this process may use: in a container, far fewer than the host has."""

import contextlib
import math
import os
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> float:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _quota(cgroups, "cpu.max"), _quota(cgroups, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def _quota(cgroups: Path, *files: str) -> float:
    """The files hold microseconds of CPU and their period. No limit is "max" in cgroups 2, and -1 in cgroups 1."""
    with contextlib.suppress(OSError, ValueError):
        quota, period = (int(word) for file in files for word in (cgroups / file).read_text().split())
        if quota > 0:
            return quota / period
    return math.inf
