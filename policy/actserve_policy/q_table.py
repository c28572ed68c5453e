"""Q-tables: which row an observation has, and `q_table.json`."""

import json
import math

import numpy as np
import pydantic_core

from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.inputs import is_mask_path
from actserve_policy.manifest import Description
from actserve_policy.spaces import Array, Box, Discrete, Space, choices, leaves

FILE = "q_table.json"
MAX_ENTRIES = 50_000_000


class StateIndex:
    """Numbers the observations of a discrete space from 0, counting the last element fastest.

    An `action_mask` entry is no part of the state.
    """

    def __init__(self, space: Space) -> None:
        self._leaves: list[int] = []
        self.counts: list[int] = []
        self.starts: list[int] = []
        for i, (path, leaf) in enumerate(leaves(space)):
            if is_mask_path(path):
                continue
            if isinstance(leaf, Box):
                raise InvalidInput(f"a Q-table needs discrete observations, but {path} is continuous ({leaf})")
            counts, starts = choices(leaf)
            self._leaves.append(i)
            self.counts += counts
            self.starts += starts
        if not self.counts:
            raise InvalidInput("a Q-table needs an observation that holds more than the action mask")
        if sum(map(math.log, self.counts)) > math.log(MAX_ENTRIES):
            raise InvalidInput(f"the observation space has more than the {MAX_ENTRIES:,} states that a Q-table holds")
        self.states = math.prod(self.counts)
        self.strides = [math.prod(self.counts[i + 1 :]) for i in range(len(self.counts))]
        self._strides = np.array(self.strides)
        self._offset = int(self._strides @ self.starts)
        self._plain = isinstance(space, Discrete)

    def __call__(self, observations: list[Array]) -> Array:
        """The [N] rows of a checked batch."""
        if self._plain:
            return observations[0] - self._offset if self._offset else observations[0]
        digits = np.hstack([observations[i].reshape(len(observations[i]), -1) for i in self._leaves])
        rows: Array = digits @ self._strides - self._offset
        return rows


class QTable:
    names = ("q_values",)

    def __init__(self, data: bytes, description: Description) -> None:
        self._index = StateIndex(description.observation_space)
        try:
            self.q_values = np.array(pydantic_core.from_json(data)["q_values"], np.float64)
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise BrokenBundle(f'{FILE} holds no "q_values" in rows of equal length: {str(error)[:200]}') from None
        shape = (self._index.states, description.output_width)
        if self.q_values.shape != shape or description.output != "q_values":
            raise BrokenBundle(f"{FILE} has shape {list(self.q_values.shape)}, but the spaces need {list(shape)}")
        if not np.isfinite(self.q_values).all():
            raise BrokenBundle(f"{FILE} holds a value that is not finite")

    def __call__(self, observations: list[Array]) -> list[Array]:
        return [self.q_values.take(self._index(observations), axis=0)]


def dumps(q_values: Array) -> bytes:
    """A [states, actions] table as JSON, one state a line, with every digit that the values need."""
    if not np.isfinite(q_values).all():
        state, action = np.argwhere(~np.isfinite(q_values))[0]
        raise InvalidInput(f"the Q-value of state {state}, action {action} is {q_values[state, action]}, not finite")
    rows = json.dumps(q_values.tolist())[1:-1].replace("], [", "],\n[")
    return f'{{"q_values": [\n{rows}\n]}}\n'.encode()
