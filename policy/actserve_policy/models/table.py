"""Q-tables: which row an observation has, and `q_table.json`."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np
import pydantic_core

from actserve_policy.description import Description
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.inputs import is_mask_path
from actserve_policy.spaces import Array, Box, Discrete, Space, choices, leaves

FILE = "q_table.json"
MAX_ENTRIES = 50_000_000

_PIECE_BYTES = 2**16
_PIECE_VALUES = 2**12
_OPENING = re.compile(rb'"q_values"\s*:\s*\[')
_BETWEEN_ROWS = re.compile(rb"\]\s*,")
_CLOSING = re.compile(rb"\]\s*\]")


class StateIndex:
    """Numbers the observations of a discrete space from 0, counting the last element fastest.

    An `action_mask` entry is no part of the state.
    """

    def __init__(self, space: Space) -> None:
        self._leaves: list[int] = []
        self._boxes: list[tuple[int, str, Array, Array]] = []
        self.counts: list[int] = []
        self.starts: list[int] = []
        for i, (path, leaf) in enumerate(leaves(space)):
            if is_mask_path(path):
                continue
            if isinstance(leaf, Box):
                self._boxes.append((i, path, *leaf.bounds()))
            counts, starts = _box_choices(path, leaf) if isinstance(leaf, Box) else choices(leaf)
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
        for i, path, low, high in self._boxes:  # a network takes values outside a Box, but a table has no row for them
            if len(outside := np.argwhere((observations[i] < low) | (observations[i] > high))):
                row, *at = outside[0].tolist()
                raise InvalidInput(
                    f"{path}{at or ''} is {observations[i][row, *at]}, but the Q-table has rows only for"
                    f" {low[*at]:.0f} to {high[*at]:.0f}"
                )
        parts = [observations[i].reshape(len(observations[i]), -1) for i in self._leaves]
        digits = np.hstack(parts, dtype=np.int64, casting="unsafe")
        rows: Array = digits @ self._strides - self._offset
        return rows


def _box_choices(path: str, box: Box) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if box.dtype.kind == "f":
        raise InvalidInput(f"a Q-table needs discrete observations, but {path} is continuous ({box})")
    low, high = (bound.ravel() for bound in box.bounds())
    if np.log(high - low + 1).sum() > math.log(MAX_ENTRIES) or np.abs(low).max() >= 2**31:
        raise InvalidInput(f"{path} ({box}) has more than the {MAX_ENTRIES:,} states that a Q-table holds")
    return tuple((high - low + 1).astype(int).tolist()), tuple(low.astype(int).tolist())


class QTable:
    names = ("q_values",)

    def __init__(self, data: bytes, description: Description) -> None:
        self._index = StateIndex(description.observation_space)
        if description.output != "q_values":
            raise BrokenBundle(f"{FILE} holds Q-values, but the manifest says {description.output}")
        self.q_values = _loads(data, self._index.states, description.output_width)

    def __call__(self, observations: list[Array], abandoned: Callable[[], bool] | None = None) -> list[Array]:
        return [self.q_values.take(self._index(observations), axis=0)]


def dumps(q_values: Array) -> bytes:
    """A [states, actions] table as JSON, one state a line, with every digit that the values need."""
    if not np.isfinite(q_values).all():
        state, action = np.argwhere(~np.isfinite(q_values))[0]
        raise InvalidInput(f"the Q-value of state {state}, action {action} is {q_values[state, action]}, not finite")
    step = max(1, _PIECE_VALUES // q_values.shape[1])
    pieces = (
        pydantic_core.to_json(q_values[first : first + step].tolist())[1:-1].replace(b",", b", ").replace(b" [", b"\n[")
        for first in range(0, len(q_values), step)
    )
    return b'{"q_values": [\n%b\n]}\n' % b",\n".join(pieces)


def _loads(data: bytes, states: int, actions: int) -> Array:
    # A value takes two bytes at least, so a manifest alone cannot ask for much memory.
    table = np.empty((min(states, len(data) // (2 * actions)), actions))
    count = 0
    width = actions
    try:
        for rows in _pieces(data):
            if rows.ndim != 2 or rows.dtype.kind not in "iuf" or (count and rows.shape[1] != width):
                raise ValueError(f"see the rows from {count} on")
            if not np.isfinite(rows).all():
                raise BrokenBundle(f"{FILE} holds a value that is not finite")
            first = count
            count += len(rows)
            width = rows.shape[1]
            if width == actions and count <= states:
                table[first:count] = rows
    except ValueError as error:
        raise BrokenBundle(f'{FILE} holds no "q_values" in rows of equal length: {str(error)[:200]}') from None
    if (count, width) != (states, actions):
        raise BrokenBundle(f"{FILE} has shape {[count, width]}, but the spaces need {[states, actions]}")
    return table


def _pieces(data: bytes) -> Iterator[Array]:
    """The rows, a few thousand at a time.

    Parsed in one call, they would take six times the table's memory, and keep a server's other threads waiting.
    """
    opening = _OPENING.search(data)
    if opening is None:
        raise ValueError("there is no such list")
    start = opening.end()
    while True:
        cut = _BETWEEN_ROWS.search(data, start + _PIECE_BYTES)
        closing = _CLOSING.search(data, start, cut.end() if cut else len(data))
        end = closing or cut
        if end is None:
            raise ValueError("the list does not end")
        yield np.array(pydantic_core.from_json(b"[%b]" % data[start : end.start() + 1]))
        start = end.end()
        if closing:
            pydantic_core.from_json(data[: opening.end()] + data[start - 1 :])  # what surrounds the rows is JSON too
            return
