"""What `actserve watch` has seen and done, for Prometheus."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from actserve_evaluation.comparison import Verdict
from actserve_evaluation.traffic.watching import Change, Look

Samples: TypeAlias = Mapping[Any, float | None]
"""Values by their tuple of labels, without the `policy` label."""


class WatchMetrics(Collector):
    def __init__(self, name: str) -> None:
        self._name = name
        self._looks = 0
        self._releases = Counter(dict.fromkeys(get_args(Change), 0))
        self._last_look = time.time()
        self._trial: Look | None = None
        self.failing = False

    def note(self, look: Look | None) -> None:
        self._looks += 1
        self._last_look = time.time()
        self._trial = look
        self.failing = False
        if look and look.change:
            self._releases[look.change] += 1
            self._trial = None

    def collect(self) -> Iterator[Metric]:
        trial = self._trial
        blocked = bool(trial and trial.comparison and trial.comparison.blocked)
        yield self._counter("looks", "Looks that succeeded.", {(): self._looks})
        releases = {(change,): count for change, count in self._releases.items()}
        yield self._counter("releases", "Canaries that were promoted or withdrawn.", releases, "change")
        yield self._gauge("failing", "1 while the last look failed.", {(): self.failing})
        yield self._gauge("blocked", "1 while the log does not fit the reward rules, or rewards stop.", {(): blocked})
        yield self._gauge("last_look_timestamp_seconds", "When a look last succeeded.", {(): self._last_look})
        if trial:
            yield from self._of_trial(trial)

    def _of_trial(self, trial: Look) -> Iterator[Metric]:
        canary = str(trial.canary)
        comparison = trial.comparison
        yield self._gauge(
            "trial_seconds", "How long it has been on trial.", {(canary,): trial.trial_seconds}, "version"
        )
        present = comparison.verdict if comparison else "inconclusive"
        verdicts = {(canary, verdict): verdict == present for verdict in get_args(Verdict)}
        yield self._gauge("verdict", "1 for the present verdict.", verdicts, "version", "verdict")
        if comparison is None:
            return
        sides = (str(trial.live), "live"), (canary, "canary")
        scored = comparison.baseline_episodes.scored, comparison.candidate_episodes.scored
        episodes = dict(zip(sides, scored, strict=True))
        yield self._gauge("scored_episodes", "The episodes that the verdict rests on.", episodes, "version", "role")
        if comparison.interval:
            means = dict(zip(sides, (comparison.baseline_mean, comparison.candidate_mean), strict=True))
            yield self._gauge("mean_return", "By the reward rules, over the trial.", means, "version", "role")
            bounds = {
                (canary, "low"): comparison.interval.low,
                (canary, "mean"): comparison.difference,
                (canary, "high"): comparison.interval.high,
            }
            yield self._gauge("difference", "Canary minus live, with its 95% interval.", bounds, "version", "bound")

    def _counter(self, name: str, text: str, values: Samples, *labels: str) -> Metric:
        return self._filled(CounterMetricFamily(f"actserve_watch_{name}", text, labels=["policy", *labels]), values)

    def _gauge(self, name: str, text: str, values: Samples, *labels: str) -> Metric:
        return self._filled(GaugeMetricFamily(f"actserve_watch_{name}", text, labels=["policy", *labels]), values)

    def _filled(self, family: CounterMetricFamily | GaugeMetricFamily, values: Samples) -> Metric:
        for labels, value in values.items():
            family.add_metric([self._name, *labels], float(value or 0))
        return family
