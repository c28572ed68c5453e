"""A loaded version: its policy, warmed and timed, with the counts of what it answers."""

import math
import time
from typing import Any

import numpy as np

from actserve_policy.actions import boxes
from actserve_policy.errors import InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.query import Query
from actserve_policy.spaces import byte_count, leaves, stack
from actserve_policy.wire import encode_info
from actserve_server.metrics.counters import Counters

_TIMED_ROWS = 64
_SLOW_SECONDS = 0.002
_MAX_OUTPUT_VALUES = 2**24
# The peak memory of answering, with the temporary arrays and the copies that encoding makes.
_ROW_BYTES = 128
_OBSERVATION_COPIES = 2
_STATE_COPIES = 8
_GREEDY_VALUE_BYTES = 20  # for each of the model's outputs, where only the index of the largest is wanted
_VALUE_BYTES = 112


class Served:
    def __init__(self, policy: LocalPolicy, counters: Counters, max_rows: int, max_bytes: int) -> None:
        self.policy = policy
        self.inputs = policy.inputs
        self.space = policy.info.observation_space
        self.action_space = policy.info.action_space
        self.action_paths = [path for path, _ in leaves(self.action_space, "action")]
        self.version = policy.info.version
        self.info = encode_info(policy.info)
        self.info_bytes = self.info.ByteSize()
        self.counters = counters.of_version(policy)
        width = policy.info.output_width
        state_size = policy.states.size
        returnable = max_bytes // state_size if state_size else max_rows  # all states must fit the next request
        self.max_rows = max(1, min(max_rows, _MAX_OUTPUT_VALUES // width, returnable))

        row_bytes = _ROW_BYTES + _OBSERVATION_COPIES * byte_count(self.space) + _STATE_COPIES * state_size
        self._row_bytes = row_bytes + _VALUE_BYTES * width
        discrete = not boxes(self.action_space)
        self._greedy_row_bytes = row_bytes + _GREEDY_VALUE_BYTES * width if discrete else self._row_bytes

        self.base_seconds = self._time(1)
        """With `row_seconds`, an estimate of the CPU time that a call will take."""
        rows = _TIMED_ROWS if self.base_seconds < _SLOW_SECONDS else 2
        self.row_seconds = max(0, (self._time(rows) - self.base_seconds) / (rows - 1))

    def bytes_for(self, rows: int, greedy: bool) -> int:
        """The memory that answering takes. Too many rows take none, as they are refused first."""
        if not 0 < rows <= self.max_rows:
            return 0
        return rows * (self._greedy_row_bytes if greedy else self._row_bytes)

    def batch(self, observations: Any, masks: Any, details: bool, states: Any) -> Query:
        """As `Inputs.batch`, within the limit on rows."""
        if (rows := _most_rows(observations)) > self.max_rows:
            raise InvalidInput(f"observations has {rows} rows, but this server takes {self.max_rows} at most")
        return self.inputs.batch(observations, masks, details, states)

    def _time(self, rows: int) -> float:
        """The first run is the warm-up. Thread time leaves out the waits for the GIL."""
        example = self.policy.info.example
        parts = self.inputs.observations(stack(self.space, [example.observation]))
        parts = [np.repeat(part, rows, axis=0) for part in parts]
        query = Query(parts, states=[b""] * rows if self.policy.info.state else None)
        best = math.inf
        for _ in range(3):
            started = time.thread_time()
            self.policy.act(query)
            best = min(best, time.thread_time() - started)
        return best


def _most_rows(observations: Any) -> int:
    if isinstance(observations, dict):
        observations = tuple(observations.values())
    if isinstance(observations, tuple):
        return max(map(_most_rows, observations), default=0)
    return len(observations) if isinstance(observations, np.ndarray) and observations.ndim else 0
