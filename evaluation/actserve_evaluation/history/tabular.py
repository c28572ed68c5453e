"""The rows of a CSV or Parquet file as decisions."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.history.cells import Cells
from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.files import File
from actserve_evaluation.history.layouts import category_of
from actserve_evaluation.history.rows import Rows
from actserve_evaluation.history.survey import Survey, cells_of
from actserve_evaluation.history.times import read_times
from actserve_policy.actions import boxes, limits
from actserve_policy.decisions.imports import Layout
from actserve_policy.episode_ids import MAX_LENGTH
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Array, Box, Space, leaves


class Tabular:
    def __init__(
        self, file: File, columns: Columns, survey: Survey, layout: Layout, missing: float | None, missing_command: str
    ) -> None:
        """An empty reward counts as `missing`. If that is None, the error suggests `missing_command`."""
        self.digest = file.digest
        self.unit = file.unit
        self.layout = layout
        self.columns = columns.given()
        self._file = file
        self._columns = columns
        self._survey = survey
        self._mark = survey.decimal_mark
        self._missing = missing
        self._missing_command = missing_command
        self._observations = _Reader(
            "observation", layout.observation_space, layout.observation_columns, layout, survey
        )
        self._actions = _Reader("action", layout.action_space, layout.action_columns, layout, survey)

    def rows(self) -> Iterator[Rows]:
        columns = self._columns
        for batch in cells_of(self._file):
            terminated = batch.get(columns.terminated or "terminated") if columns.episode else None
            truncated = batch.get(columns.truncated or "truncated") if columns.episode else None
            yield Rows(
                lines=batch[columns.action[0]].lines,
                observations=self._observations.leaves(batch),
                actions=self._actions.leaves(batch),
                rewards=self._rewards(batch[columns.reward]) if columns.reward else None,
                log_probs=self._log_probs(batch[columns.probability]) if columns.probability else None,
                episodes=_ids(batch[columns.episode], needed=True) if columns.episode else None,
                keys=_ids(batch[columns.key], needed=False) if columns.key else None,
                times=read_times(batch[columns.time], self._mark, self._survey.day_first) if columns.time else None,
                terminated=self._flags(terminated) if terminated else None,
                truncated=self._flags(truncated) if truncated else None,
            )

    def _rewards(self, cells: Cells) -> Array:
        rewards = cells.numbers(self._mark)
        if self._missing is None:
            cells.check(
                ~cells.empty, f"a reward is needed. If an empty cell means 0, first run `{self._missing_command}`"
            )
        else:
            rewards[cells.empty] = self._missing
        cells.check(~np.isnan(rewards), "a finite number is needed")
        return rewards

    def _log_probs(self, cells: Cells) -> Array:
        probabilities = cells.numbers(self._mark)
        if boxes(self.layout.action_space):
            cells.check(probabilities > 0, "the density of a continuous action is above 0")
        else:
            cells.check((probabilities > 0) & (probabilities <= 1), "a probability above 0 and at most 1 is needed")
        log_probs: Array = np.log(probabilities)
        return log_probs

    def _flags(self, cells: Cells) -> Array:
        flags = np.where(cells.empty, 0, cells.numbers(self._mark))
        cells.check((flags == 0) | (flags == 1), "true or 1, and false or 0, are needed")
        return flags.astype(bool)


class _Reader:
    """Makes the leaves of an observation or an action, whose elements are the values of its columns in order."""

    def __init__(self, role: str, space: Space, columns: Sequence[str], layout: Layout, survey: Survey) -> None:
        self._role = role
        self._leaves = [leaf for _, leaf in leaves(space)]
        self._columns = columns
        self._survey = survey
        self._categories = {
            name: {text: number for number, text in enumerate(texts)} for name, texts in layout.categories.items()
        }
        lows = []
        highs = []
        for leaf in self._leaves:
            low, high = _box_limits(leaf, role) if isinstance(leaf, Box) else limits(leaf)
            lows.append(np.ravel(low))
            highs.append(np.ravel(high))
        self._low = np.concatenate(lows)
        self._high = np.concatenate(highs)
        self._sizes = [math.prod(leaf.shape) for leaf in self._leaves]
        self._whole = np.repeat([leaf.dtype.kind != "f" for leaf in self._leaves], self._sizes)

    def leaves(self, batch: dict[str, Cells]) -> list[Array]:
        parts = []
        first = 0
        for name in self._columns:
            elements = slice(first, first + self._survey.contents[name].width)
            parts.append(self._values(batch[name], elements))
            first = elements.stop
        by_leaf = np.split(np.hstack(parts), np.cumsum(self._sizes[:-1], dtype=int), axis=1)
        return [
            values.reshape(-1, *leaf.shape).astype(leaf.dtype)
            for leaf, values in zip(self._leaves, by_leaf, strict=True)
        ]

    def _values(self, cells: Cells, elements: slice) -> Array:
        """[rows, width] numbers."""
        mark = self._survey.mark_of(cells.name)
        low = self._low[elements]
        high = self._high[elements]
        if (known := self._categories.get(cells.name)) is not None:
            if self._role == "action":
                cells.check(~cells.empty, "every row needs its action. If that was to do nothing, give it a name")
            numbers = cells.each_text(lambda text: category_of(text, known, mark), np.int64)
            cells.check(
                numbers >= 0,
                f"the policy's space has room only for {listed([brief(text) for text in known], 10)}. To leave room"
                f" for more, import all the files under a new name, with `{self._role}_space=`",
            )
            return numbers[:, None]
        rows = len(cells.values)
        cells = cells.elements() if self._survey.contents[cells.name].is_list else cells
        if len(cells.values) != rows * len(low):
            found = f"{len(cells.values) // rows} values in {cells.name}"
            raise InvalidInput(f"{cells.unit} {cells.lines[0]} has {found}, but earlier ones have {len(low)}")
        values = cells.numbers(mark)
        cells.check(~np.isnan(values), "a finite number is needed. If the column holds labels, name it in `category=`")
        values = values.reshape(rows, len(low))
        fitting = (low <= values) & (values <= high) & (~self._whole[elements] | (values % 1 == 0))
        if not fitting.all():
            index = int(fitting.argmin())
            element = index % len(low)
            kind = "whole numbers" if self._whole[elements][element] else "numbers"
            raise cells.problem(
                index, f"the {self._role}'s space has {kind} from {low[element]:g} to {high[element]:g}"
            )
        return values


def _box_limits(box: Box, role: str) -> tuple[Array, Array]:
    """The range to accept. An observation may exceed its bounds, as in a call; an action only by their rounding."""
    if box.dtype.kind == "b":
        least = 0.0
        most = 1.0
    else:
        info = np.finfo(box.dtype) if box.dtype.kind == "f" else np.iinfo(box.dtype)
        least = float(info.min)
        most = float(info.max)
    low, high = (bound.ravel() for bound in box.bounds())
    if role == "observation":
        return np.full_like(low, least), np.full_like(high, most)
    return np.maximum(low - 1e-6 * np.abs(low), least), np.minimum(high + 1e-6 * np.abs(high), most)


def _ids(cells: Cells, needed: bool) -> pa.Array:
    texts = cells.texts()
    fitting = pc.and_(pc.less_equal(pc.utf8_length(texts), MAX_LENGTH), pc.utf8_is_printable(texts))
    cells.check(
        fitting.fill_null(not needed).to_numpy(zero_copy_only=False),
        f"text of 1 to {MAX_LENGTH} printable characters is needed",
    )
    return texts
