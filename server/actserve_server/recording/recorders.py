"""A worker's decision log."""

import time

import pyarrow as pa

from actserve_policy.store.blobs import open_blobs
from actserve_server.metrics.counters import Counters, Series
from actserve_server.recording.decisions import DecisionRecorder
from actserve_server.recording.rewards import RewardRecorder
from actserve_server.settings import Settings


class Recorders:
    """Each has a queue and a thread of its own, so that a durable reward does not wait for a file of decisions."""

    def __init__(self, location: str, settings: Settings, counters: Counters) -> None:
        blobs = open_blobs(location, retry_seconds=1)  # the writers go on trying, and report it
        self.decisions = DecisionRecorder(blobs, settings, counters)
        self.rewards = RewardRecorder(blobs, settings, counters)
        self._writers = self.decisions.writer, self.rewards.writer
        pa.array([0]).take([0])  # what pyarrow imports at its first use would otherwise hold up calls

    def gauges(self) -> dict[Series, float]:
        return self.decisions.writer.gauges() | self.rewards.writer.gauges()

    def close(self, seconds: float) -> None:
        """Blocks until what is queued has been stored, or the time is up."""
        deadline = time.monotonic() + seconds
        for writer in self._writers:
            writer.hurry()
        for writer in self._writers:
            writer.wait(deadline)
