"""The Prometheus metrics of `actserve train --follow`."""

import math

from prometheus_client import CollectorRegistry, Counter, Gauge

from actserve_trainer.following.status import FollowerStatus


class FollowerMetrics:
    """Counters cover this process only. The run's own totals cannot serve: a restart sets them back to its last
    version's.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._last: FollowerStatus | None = None
        self._steps = self._counter("steps", "Steps that were learnt from.")
        self._episodes = self._counter("episodes", "Episodes that were learnt from.")
        self._left_out = self._counter("left_out", "Episodes, or stray rewards, that were left out.", "reason")
        self._versions = self._counter("versions", "Versions that were published, whether or not they were released.")
        self._paused = self._gauge("paused", "1 while the log does not fit the reward rules.")
        self._failing = self._gauge("failing", "1 while the log or the store cannot be used.")
        self._last_episode = self._gauge("last_episode_timestamp_seconds", "When it last learnt from an episode.")
        self._last_version = self._gauge("last_version_timestamp_seconds", "When it last published a version.")
        self._mean_return = self._gauge("mean_return", "The mean return of the latest 100 episodes, or NaN.")

    def update(self, status: FollowerStatus) -> None:
        last = self._last or status
        name = status.name
        self._steps.labels(name).inc(max(status.steps - last.steps, 0))
        self._episodes.labels(name).inc(max(status.episodes - last.episodes, 0))
        for reason, now, before in zip(status.left_out._fields, status.left_out, last.left_out, strict=True):
            self._left_out.labels(name, reason).inc(max(now - before, 0))
        self._versions.labels(name).inc(status.saved != last.saved)
        self._paused.labels(name).set(status.paused is not None)
        self._failing.labels(name).set(status.failing is not None)
        self._last_episode.labels(name).set(status.last_episode)
        self._last_version.labels(name).set(status.last_version)
        self._mean_return.labels(name).set(math.nan if status.mean_return is None else status.mean_return)
        self._last = status

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"actserve_follower_{name}", meaning, ["policy", *labels], registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"actserve_follower_{name}", meaning, ["policy"], registry=self.registry)
