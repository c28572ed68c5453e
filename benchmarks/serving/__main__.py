"""Measures one worker beside Triton. It needs Linux on x86-64, and `make bench-tools`.

python -m benchmarks.serving [PART...]    the default is all of them
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.serving import decision_log, distance, footprint, policies, speed

PARTS = {
    "calls": speed.calls,
    "steps": speed.steps,
    "large": speed.large,
    "distance": distance.large_request,
    "mixed": speed.mixed,
    "in-process": speed.in_process,
    "log": decision_log.calls,
    "log-large": decision_log.large,
    "log-loop": decision_log.loop,
    "start": footprint.start_and_idle,
    "promotions": footprint.promotions,
    "overload": footprint.overload,
    "memory": footprint.memory,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as folder:
            models = Path(folder) / "models"
            policies.publish(models, ["vector"] if PARTS[part].__module__ == footprint.__name__ else policies.BUNDLES)
            PARTS[part](Path(folder), models)
