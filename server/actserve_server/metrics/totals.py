"""Sums the workers' reports, as Prometheus's metric families. The sums outlive any one worker."""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from actserve_server.metrics.counters import BUCKETS, SUM, Series

KEPT_VERSIONS = 16
_OF_VERSION = ("policy", "version")
_COUNTERS = {
    "calls": ((*_OF_VERSION, "method", "status"), "Calls, and requests on streams."),
    "observations": (_OF_VERSION, "Observations answered, counting each row of a batch."),
    "decisions": (_OF_VERSION, "With a decision log: observations answered, but for those of evaluations."),
    "observations_outside": ((*_OF_VERSION, "part"), "Observations with a value outside the range seen in training."),
    "actions": ((*_OF_VERSION, "part", "action"), "Actions chosen. A continuous one is low, inside or high."),
    "loads": ((*_OF_VERSION, "result"), "Attempts to load a version."),
    "load_failures": ((), "Attempts to load any version that failed."),
    "rewards": (_OF_VERSION, "Rewards that were reported. The version is empty where it is not known."),
    "reward_gains": (_OF_VERSION, "The sum of the positive rewards that were reported."),
    "reward_losses": (_OF_VERSION, "The sum of the negative rewards that were reported, as a positive number."),
    "episodes": ((*_OF_VERSION, "end"), "Episodes that a reward ended, as terminated or truncated."),
    "log_written": (("policy", "kind"), "Decisions and rewards that the decision log has stored."),
    "log_dropped": (("policy", "kind"), "Rows that the decision log has lost, as its queue was full."),
    "lost_streams": ((), "StreamActions calls that were cancelled, or lost their connection."),
    "listener_restarts": ((), "Times that a port stopped accepting connections, and was opened again."),
    "worker_restarts": ((), "Workers that died or froze, and were replaced."),
}
_HISTOGRAMS = {
    "call_seconds": ((*_OF_VERSION, "method"), "Time from a parsed request to its reply, for answered calls."),
    "batch_rows": (_OF_VERSION, "Observations per batch."),
    "merged_calls": (_OF_VERSION, "Calls that one run of the model answered."),
}
_GAUGES = {
    "serving_workers": ((*_OF_VERSION, "role"), "Workers on which a version is live, or the canary."),
    "stale_workers": (("policy",), "Workers that cannot follow a policy's newest release, and answer as before."),
    "store_unreachable": ((), "Workers that cannot read the store, and answer from memory."),
    "ready_workers": ((), "Workers that have a policy and are not stopping."),
    "loaded_versions": ((), "Versions in memory, summed over the workers."),
    "in_flight": ((), "Calls that wait for their batch, a thread or a load."),
    "held_bytes": ((), "Memory that calls hold: requests, the work on them, and replies that are not sent yet."),
    "memory_budget_bytes": ((), "The most memory that calls may hold, summed over the workers."),
    "open_streams": ((), "Open StreamActions calls."),
    "log_queue_bytes": (("kind",), "Memory of what the decision log has not stored yet."),
    "log_failing": (("kind",), "Workers that cannot write the decision log."),
}
READY = Series("ready_workers")


class MetricsReport(NamedTuple):
    counts: dict[Series, float]
    """Since the worker's last report."""
    gauges: dict[Series, float]


class Totals:
    """Keeps the series of each policy's most recently active versions, so that releases do not pile up."""

    def __init__(self) -> None:
        self._policies: defaultdict[str, OrderedDict[str, defaultdict[Series, float]]] = defaultdict(OrderedDict)
        self._gauges: dict[Series, float] = {}
        self._lock = threading.Lock()
        self.count({Series(name): 0 for name, (label_names, _) in _COUNTERS.items() if not label_names})

    @property
    def ready(self) -> bool:
        return self._gauges.get(READY, 0) > 0

    def count(self, counts: dict[Series, float]) -> None:
        with self._lock:
            for series, amount in counts.items():
                versions = self._policies[series.policy]
                versions.setdefault(series.version, defaultdict(float))[series] += amount
                versions.move_to_end(series.version)
            serving = {(series.policy, series.version) for series in self._gauges}
            for policy, versions in self._policies.items():
                for version in [old for old in list(versions)[:-KEPT_VERSIONS] if (policy, old) not in serving]:
                    if version:  # the policy's own series stay
                        del versions[version]

    def update(self, reports: Iterable[MetricsReport]) -> None:
        """Takes one report from each worker."""
        gauges: defaultdict[Series, float] = defaultdict(float, {READY: 0})
        for report in reports:
            self.count(report.counts)
            for series, value in report.gauges.items():
                gauges[series] += value
        self._gauges = gauges

    def collect(self) -> Iterator[Metric]:
        values: defaultdict[str, dict[tuple[str, ...], float]] = defaultdict(dict)
        with self._lock:
            groups = [counts for versions in self._policies.values() for counts in versions.values()]
            for series, value in (item for group in [*groups, self._gauges] for item in group.items()):
                values[series.metric][series.policy, series.version, *series.labels] = value
        for kinds, family_type in ((_COUNTERS, CounterMetricFamily), (_GAUGES, GaugeMetricFamily)):
            for name, (label_names, text) in kinds.items():
                family = family_type(f"actserve_{name}", text, labels=label_names)
                for labels, value in sorted(values[name].items()):
                    family.add_metric(_named(labels, label_names), value)
                yield family
        for name in _HISTOGRAMS:
            yield _histogram(name, values[name])


def _named(labels: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Every series has a policy and a version, of which a metric may use neither."""
    return [label for name, label in zip(_OF_VERSION, labels, strict=False) if name in names] + list(labels[2:])


def _histogram(name: str, values: dict[tuple[str, ...], float]) -> Metric:
    label_names, text = _HISTOGRAMS[name]
    family = HistogramMetricFamily(f"actserve_{name}", text, labels=label_names)
    bounds = [*(str(float(bound)) for bound in BUCKETS[name]), "+Inf"]
    for labels in sorted(key[:-1] for key in values if key[-1] == SUM):
        counts = accumulate(values.get((*labels, str(bucket)), 0) for bucket in range(len(bounds)))
        family.add_metric(labels, list(zip(bounds, counts, strict=True)), values[*labels, SUM])
    return family
