"""A loaded version: its policy, warmed and timed, with the counts of what it answers."""

import math
import time
from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.query import Query
from actserve_policy.spaces import byte_count, stack
from actserve_policy.wire import encode_info
from actserve_server.metrics.counters import Counters

_TIMED_ROWS, _FEW_ROWS = 64, 8
_SLOW_SECONDS = 0.002
_MAX_OUTPUT_VALUES = 2**24
_MIN_SECONDS_PER_BYTE = 1e-9  # checking and counting alone, should the timing say less


class Served:
    def __init__(self, policy: LocalPolicy, counters: Counters, max_rows: int, max_bytes: int) -> None:
        self.policy, self.inputs = policy, policy.inputs
        self.space = policy.info.observation_space
        self.action_space = policy.info.action_space
        self.version = policy.info.version
        self.info = encode_info(policy.info)
        self.counters = counters.of_version(policy)
        self._state_size = policy.states.size
        returnable = max_bytes // self._state_size if self._state_size else max_rows  # the next request holds them all
        self.max_rows = max(1, min(max_rows, _MAX_OUTPUT_VALUES // policy.info.output_width, returnable))
        self.base_seconds = self._time(1)
        """With `seconds_per_byte` of the request, an estimate of the CPU time that a call will take."""
        rows = _TIMED_ROWS if self.base_seconds < _SLOW_SECONDS else 2
        row_bytes = self._state_size + byte_count(self.space)
        per_row = (self._time(rows) - self.base_seconds) / (rows - 1)
        self.seconds_per_byte = max(per_row / row_bytes, _MIN_SECONDS_PER_BYTE)
        self.few_rows_bytes = _FEW_ROWS * row_bytes + 256
        """The size of a request with a few observations, or with one that is written out at length."""

    def state_bytes(self, rows: int) -> int:
        """What a call's states come to. Empty ones cost as much to answer as full ones."""
        return min(rows, self.max_rows) * self._state_size

    def batch(self, observations: Any, masks: Any, details: bool, states: Any) -> Query:
        """As `Inputs.batch`, within the limit on rows."""
        first = observations
        while isinstance(first, tuple | dict) and first:
            first = first[0] if isinstance(first, tuple) else next(iter(first.values()))
        if isinstance(first, np.ndarray) and first.ndim and len(first) > self.max_rows:
            raise InvalidInput(f"observations has {len(first)} rows, but this server takes {self.max_rows} at most")
        return self.inputs.batch(observations, masks, details, states)

    def _time(self, rows: int) -> float:
        """The first run is the warm-up. The clock is this thread's, which waiting for the interpreter does not move."""
        example = self.policy.info.example
        parts = self.inputs.observations(stack(self.space, [example.observation]))
        parts = [np.repeat(part, rows, axis=0) for part in parts]
        query, best = Query(parts, states=[b""] * rows if self.policy.info.state else None), math.inf
        for _ in range(3):
            started = time.thread_time()
            self.policy.act(query)
            best = min(best, time.thread_time() - started)
        return best
