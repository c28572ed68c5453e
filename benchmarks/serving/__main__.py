"""Serves a 4-256-256-2 network from one process, beside MLServer and an empty gRPC handler. It needs Linux and h2load.

python -m benchmarks.serving [speed] [start] [promotions] [overload] [memory]    the default is all
"""

import sys
import tempfile
from pathlib import Path

from actserve_policy import Store
from benchmarks.serving import footprint, speed
from benchmarks.serving.figures import bundle

PARTS = {
    "speed": speed.run,
    "start": footprint.start_and_idle,
    "promotions": footprint.promotions,
    "overload": footprint.overload,
    "memory": footprint.memory,
}

for part in sys.argv[1:] or PARTS:
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder) / "models"
        Store(models).publish("bench", bundle())
        PARTS[part](Path(folder), models)
