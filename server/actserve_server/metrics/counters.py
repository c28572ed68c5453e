"""Counts what a worker does. A call only appends to a list; numpy folds the lists for each report.

Every label comes from the store or from a fixed list, never from a request.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from actserve_policy.actions import concatenated, continuous_size, limits
from actserve_policy.local import LocalPolicy
from actserve_policy.spaces import Array, Box, Space, element_count, flatten, leaves, mask_size

BUCKETS: dict[str, Sequence[float]] = {
    "call_seconds": (0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5),
    "batch_rows": (1, 4, 16, 64, 256, 1024, 4096, 16384),
    "merged_calls": (1, 2, 4, 8, 16, 32, 64, 128, 256),
}
SUM = "sum"
"""Stands for a histogram's sum, where the last label is otherwise the index of a bucket."""
_MAX_ACTION_SERIES = 256
_NARROW = 16  # numpy is slow to reduce along an axis of up to this length
_MAX_KEPT_ELEMENTS = 4096  # a larger batch is counted at once, rather than kept until the next fold


class Series(NamedTuple):
    metric: str
    policy: str = ""
    version: str = ""
    labels: tuple[str, ...] = ()


class Counters:
    """What has been counted since the last `take`. Any thread may add."""

    def __init__(self) -> None:
        self._counts: defaultdict[Series, float] = defaultdict(float)
        self._versions: deque[tuple[weakref.ref[LocalPolicy], VersionCounters]] = deque()
        self._lock = threading.Lock()

    def add(self, series: Series, amount: float = 1) -> None:
        with self._lock:
            self._counts[series] += amount

    def start_at_zero(self, policy: str, version: str, keeps_log: bool) -> None:
        """Prometheus's `increase` misses the first rise of a counter that was absent until then."""
        series = [Series("loads", policy, version, ("failed",)), Series("observations", policy, version)]
        if keeps_log:
            series.append(Series("decisions", policy, version))
            for label in (version, ""):
                series += [Series(metric, policy, label) for metric in ("rewards", "reward_gains", "reward_losses")]
                series += [Series("episodes", policy, label, (end,)) for end in ("terminated", "truncated")]
            for kind in ("decisions", "rewards"):
                series += [Series(metric, policy, labels=(kind,)) for metric in ("log_written", "log_dropped")]
        for one in series:
            self.add(one, 0)

    def of_version(self, policy: LocalPolicy) -> "VersionCounters":
        counters = VersionCounters(self, policy)
        self._versions.append((weakref.ref(policy), counters))
        return counters

    def take(self) -> dict[Series, float]:
        """On the event loop."""
        for _ in range(len(self._versions)):
            policy, counters = self._versions.popleft()
            if policy() is not None:
                self._versions.append((policy, counters))
            counters.fold()
        with self._lock:
            counts = self._counts
            self._counts = defaultdict(float)
        return counts


class VersionCounters:
    """The counts of one loaded version."""

    def __init__(self, counters: Counters, policy: LocalPolicy) -> None:
        info = policy.info
        self._counters = counters
        self._policy = info.name
        self._version = str(info.version)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        """How long each answered call took, by method. Only the event loop touches it."""
        self._kept: deque[tuple[list[Array], Any]] = deque()
        self._observed: dict[str, deque[int]] = {"batch_rows": deque(), "merged_calls": deque()}
        parts = leaves(info.observation_space)
        self._most_kept_rows = _MAX_KEPT_ELEMENTS // (element_count(info.observation_space) + info.output_width)
        ranges = policy.manifest.observation_ranges
        self._trained_ranges = [
            _TrainedRange(leaf=i, path=path, low=np.array(ranges[path].low), high=np.array(ranges[path].high))
            for i, (path, _) in enumerate(parts)
            if path in ranges
        ]
        for trained in self._trained_ranges:
            self.add("observations_outside", (trained.path,), 0)
        self._action_space = info.action_space
        series = mask_size(info.action_space) + 3 * continuous_size(info.action_space)
        self._elements = _elements_of(info.action_space) if series <= _MAX_ACTION_SERIES else []

    def add(self, metric: str, labels: tuple[str, ...] = (), amount: float = 1) -> None:
        self._counters.add(Series(metric, self._policy, self._version, labels), amount)

    def decided(self, observations: list[Array], actions: Any, calls: int) -> None:
        """One run of the model, for this many calls."""
        self._observed["merged_calls"].append(calls)
        if len(observations[0]) <= self._most_kept_rows:
            self._kept.append((observations, actions))
        else:
            self._count(observations, flatten(self._action_space, actions))

    def batches(self, rows_of_calls: list[int]) -> None:
        self._observed["batch_rows"].extend(rows_of_calls)

    def fold(self) -> None:
        while self.seconds:
            method, seconds = self.seconds.popitem()
            self.add("calls", (method, "OK"), len(seconds))
            self._observe("call_seconds", (method,), seconds)
        for histogram, values in self._observed.items():
            if values:
                self._observe(histogram, (), _drained(values))
        if self._kept:
            observations, actions = zip(*_drained(self._kept), strict=True)
            joined = [np.concatenate(leaf) for leaf in zip(*observations, strict=True)]
            self._count(joined, concatenated(self._action_space, actions))

    def _observe(self, metric: str, labels: tuple[str, ...], values: Sequence[float]) -> None:
        self.add(metric, (*labels, SUM), sum(values))
        for bucket, count in _occurrences(np.searchsorted(BUCKETS[metric], values)):
            self.add(metric, (*labels, str(bucket)), count)

    def _count(self, observations: list[Array], actions: list[Array]) -> None:
        rows = len(actions[0])
        self.add("observations", (), rows)
        for trained in self._trained_ranges:
            flat = observations[trained.leaf].reshape(rows, -1)
            if flat.shape[1] <= _NARROW:
                flat = np.asfortranarray(flat)
            outside = (flat < trained.low) | (flat > trained.high)
            self.add("observations_outside", (trained.path,), int(outside.any(axis=1).sum()) if outside.any() else 0)
        columns = (column for leaf in actions for column in leaf.reshape(rows, -1).T)
        for element, column in zip(self._elements, columns, strict=False):
            if element.continuous:
                for position, count in _occurrences((column > element.low) * (1 + (column >= element.high))):
                    self.add("actions", (element.label, ("low", "inside", "high")[position]), count)
            else:
                for offset, count in _occurrences(column - element.low):
                    self.add("actions", (element.label, str(offset + element.low)), count)


class _TrainedRange(NamedTuple):
    """The extremes that training saw in one leaf of the observation."""

    leaf: int
    path: str
    low: Array
    high: Array


class _Element(NamedTuple):
    """One number of an action."""

    label: str
    continuous: bool
    low: Any
    high: Any


def _elements_of(space: Space) -> list[_Element]:
    """Labelled by their index, which in a Dict or a Tuple follows the leaf's path, as in `aim[1]`."""
    elements = []
    for path, leaf in leaves(space, ""):
        low, high = limits(leaf)
        name = path.removeprefix(".")
        for i in range(low.size):
            label = str(i) if leaf is space else f"{name}[{i}]" if leaf.shape else name
            elements.append(_Element(label, continuous=isinstance(leaf, Box), low=low.flat[i], high=high.flat[i]))
    return elements


def _drained(values: deque[Any]) -> list[Any]:
    """Other threads may append meanwhile."""
    return [values.popleft() for _ in range(len(values))]


def _occurrences(indices: Array) -> Iterable[tuple[int, int]]:
    return ((index, count) for index, count in enumerate(np.bincount(indices).tolist()) if count)
