"""The second pass over a file: each row's step number, and whether the log already has the row.

It keeps a few numbers for each row, and none of its values.
"""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_evaluation.history.files import MOST_ROWS
from actserve_evaluation.history.fingerprints import fingerprints, logged_values
from actserve_evaluation.history.overlap import FEWEST_SHARED_ROWS, RowHashes, find_overlap
from actserve_evaluation.history.rows import Rows, Source
from actserve_policy.decisions.imports import Import
from actserve_policy.decisions.keys import KINDS, Kind
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.rows import hashed, indices_in, run_starts
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.noise import splitmix64
from actserve_policy.spaces import Array

_ID_DIGITS = 16
_REUSED_ID = (
    "is of the episode {}, which the log already has with other values. Give each episode its own id, also across"
    " files, and keep its rows in one file"
)
_CHANGED_ROW = (
    "was imported before, as {}, with another reward or probability. Rows cannot be changed: import only the new ones,"
    " or all of them under a new name"
)

_CHANGED_OVERLAP = (
    "is from a time that an earlier file covered, with other rewards or probabilities. Rows cannot be changed: import"
    " only the new ones, or all of them under a new name"
)


class Plan:
    """Each array has an entry for every row of the file. Every row is checked here, before any is written."""

    def __init__(self, source: Source, log: DecisionLog, earlier: Sequence[Import]) -> None:
        self._source = source
        self._log = log
        read = self._read_rows(earlier)
        self.rows = len(read["decisions"])
        if not self.rows:
            raise InvalidInput("it has no rows")
        self._fingerprints = {kind: read.pop(kind) for kind in KINDS}
        self.erased = read.pop("erased").view(bool)
        self.steps = np.zeros(self.rows, np.uint32)
        self.is_last = np.ones(self.rows, bool)
        self.present = {kind: np.zeros(self.rows, bool) for kind in KINDS}
        """Whether the log has the row's decision, and its reward."""
        self._has_episodes = bool(len(read["episodes"]))
        if self._has_episodes:
            self._find_present(*self._number_steps(read))
        elif self._repeated:
            names = np.empty(self.rows, np.uint64)
            for start in range(0, self.rows, MOST_ROWS):
                stop = min(start + MOST_ROWS, self.rows)
                names[start:stop] = _hashed(self.ids(start, stop))
            order = np.argsort(names).astype(np.uint32)
            names.sort()
            self._find_present(names, order)
        if len(read["identities"]):
            self._find_overlap(read["times"], read["identities"], earlier)

    def digests(self, start: int, stop: int) -> pa.Array:
        """For each of these rows, the digest of the first imported file that had it."""
        digests = [record.digest for record in self._repeated] + [self._source.digest]
        owners = np.searchsorted([record.rows for record in self._repeated], np.arange(start, stop), "right")
        return pa.array(digests).take(owners)

    def ids(self, start: int, stop: int) -> pa.Array:
        """Episode ids for a file with no episode column: each row's file digest and number."""
        prefixes = pc.utf8_slice_codeunits(self.digests(start, stop), 0, _ID_DIGITS)
        return pc.binary_join_element_wise(prefixes, pa.array(np.arange(start, stop) + 1).cast(pa.string()), "-")

    def _read_rows(self, earlier: Sequence[Import]) -> dict[str, Array]:
        codes = {
            "decisions": "I",
            "rewards": "I",
            "erased": "B",
            "episodes": "Q",
            "times": "q",
            "ends": "B",
            "identities": "Q",
        }
        kept = {name: array.array(code) for name, code in codes.items()}  # they grow in place, unlike numpy's
        self._repeated: list[Import] = []
        """Earlier imports that this file starts with: it is the same file, saved again or grown."""
        running_hash = np.uint64(0)
        self._log.erasures.refresh()
        for rows in self._source.rows():
            start = len(kept["decisions"])
            count = len(rows.lines)
            unknown = np.full(count, np.nan)
            columns = {
                "decisions": fingerprints(
                    [*rows.observations, *rows.actions, unknown if rows.log_probs is None else rows.log_probs]
                ),
                "rewards": fingerprints([unknown if rows.rewards is None else rows.rewards]),
                "erased": self._erased(rows),
            }
            identities = _identities(rows, columns["rewards"])
            if earlier and rows.episodes is None and rows.times is not None:
                columns["times"] = rows.times
                columns["identities"] = identities
            if rows.episodes is not None:
                columns["episodes"] = _hashed(rows.episodes)
                flags = [flag for flag in (rows.terminated, rows.truncated) if flag is not None]
                columns["ends"] = np.any([np.zeros(count, bool), *flags], axis=0)
                if rows.times is not None:
                    columns["times"] = rows.times
            for name, column in columns.items():
                kept[name].frombytes(column.astype(codes[name]).tobytes())
            numbers = np.arange(start, start + count, dtype=np.uint64)
            running = running_hash + splitmix64(identities + numbers).cumsum()
            running_hash = running[-1]
            for record in earlier:
                if start < record.rows <= start + count and self._repeats(record, running[record.rows - start - 1]):
                    self._repeated.append(record)
        self._repeated.sort(key=lambda record: record.rows)
        self.rows_hash = f"{running_hash:016x}"
        return {name: np.asarray(column) for name, column in kept.items()}

    def _repeats(self, record: Import, rows_hash: Any) -> bool:
        if record.digest == self._source.digest:
            return True
        return record.rows >= FEWEST_SHARED_ROWS and record.rows_hash == f"{rows_hash:016x}"

    def _erased(self, rows: Rows) -> Array:
        nulls = pa.nulls(len(rows.lines), pa.string())
        ids = {"episode_id": rows.episodes or nulls, "episode_key": rows.keys or nulls}
        return self._log.erasures.erased(pa.table(ids))

    def _number_steps(self, read: dict[str, Array]) -> tuple[Array, Array]:
        """Numbers each episode's steps by time, then by file order. Returns the sorted step hashes, and the row of
        each.
        """
        episodes = read.pop("episodes")
        order = np.lexsort((read.pop("times"), episodes) if len(read["times"]) else (episodes,)).astype(np.uint32)
        episodes.sort()
        starts = run_starts(episodes).astype(np.uint32)
        lengths = np.diff(starts, append=np.uint32(self.rows))
        steps = np.arange(self.rows, dtype=np.uint32) - starts.repeat(lengths)
        self.steps[order] = steps
        self.is_last[order[:-1]] = steps[1:] == 0
        self.erased[order] = np.logical_or.reduceat(self.erased[order], starts).repeat(lengths)
        if (early := read["ends"].view(bool) & ~self.is_last).any():
            raise self._problem(int(early.argmax()), "ends the episode {}, but it has later rows. Give each its own id")
        episodes += steps
        return episodes, order

    def _find_present(self, names: Array, order: Array) -> None:
        if not self._log.has_decisions() and not next(self._log.files("rewards"), None):
            return
        values = {"decisions": ["observation", "action", "log_prob"], "rewards": ["reward", "terminated", "truncated"]}
        for kind in KINDS:
            for table in self._log.batches(kind, ["episode_id", "step", *values[kind]]):
                found = indices_in(names, hashed(table["episode_id"]) + table["step"].to_numpy().astype(np.uint64))
                rows = order[found[found >= 0]]
                if len(rows):
                    self._check_same(kind, rows, table.filter(found >= 0))
                    self.present[kind][rows] = True

    def _find_overlap(self, times: Array, identities: Array, earlier: Sequence[Import]) -> None:
        """Adds the rows that the log has from files which this one does not start with."""
        others = [record.digest for record in earlier if record not in self._repeated]
        kept = np.flatnonzero(~self.erased)
        if not others or not len(kept):
            return
        hashes = RowHashes(
            times=times[kept],
            identities=identities[kept],
            decisions=self._fingerprints["decisions"][kept],
            rewards=self._fingerprints["rewards"][kept],
        )
        overlap = find_overlap(hashes, self._log, self._source.layout, others)
        if overlap.changed.any():
            raise self._problem(int(kept[overlap.changed.argmax()]), _CHANGED_OVERLAP)
        for kind in KINDS:
            self.present[kind][kept[overlap.shared]] = True

    def _check_same(self, kind: Kind, rows: Array, logged: pa.Table) -> None:
        """Refuses a row whose id the log has with other values, as when two files both number their episodes from 0."""
        if kind == "decisions":
            found = fingerprints([*logged_values(logged, self._source.layout), logged["log_prob"].to_numpy()])
            differs = np.zeros(len(rows), bool)
        else:
            found = fingerprints([logged["reward"].to_numpy()])
            differs = (logged["terminated"].to_numpy() | logged["truncated"].to_numpy()) != self.is_last[rows]
        differs |= found.astype(np.uint32) != self._fingerprints[kind][rows]
        if differs.any():
            raise self._problem(int(rows[differs].min()), _REUSED_ID if self._has_episodes else _CHANGED_ROW)

    def _problem(self, row: int, text: str) -> InvalidInput:
        """`text` has a {} for the episode. Neither that nor the line number was kept, so the file is read again."""
        start = 0
        for rows in self._source.rows():
            if row < start + len(rows.lines):
                break
            start += len(rows.lines)
        episode = rows.episodes[row - start] if rows.episodes else self.ids(row, row + 1)[0]
        return InvalidInput(f"{self._source.unit} {rows.lines[row - start]} {text.format(brief(episode.as_py()))}")


def _hashed(texts: pa.Array) -> Array:
    return hashed(pa.chunked_array([texts]))


def _identities(rows: Rows, reward_fingerprints: Array) -> Array:
    """A hash that identifies each row. If rows have times the reward is left out, as a later file may fill it in."""
    identities = fingerprints([*rows.observations, *rows.actions])
    identities += reward_fingerprints if rows.times is None else rows.times.view(np.uint64)
    if rows.keys:
        identities += _hashed(rows.keys)
    mixed: Array = splitmix64(identities)
    return mixed
