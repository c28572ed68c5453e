"""The log's decisions and rewards as compact arrays, in which one number names an episode, and one a step.

Ids are hashed to 64 bits, so a log of ten million episodes has a collision about once in 400,000 logs.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from actserve_policy.decisions.reading import microseconds
from actserve_policy.spaces import Array

DECISION_COLUMNS = "time", "episode_id", "step", "version"
REWARD_COLUMNS = "time", "episode_id", "step", "reward", "terminated", "truncated", "reward_id"

_STEP = [("episode", "u8"), ("time", "i8"), ("step", "u4")]
DECISION = np.dtype([*_STEP, ("version", "u4"), ("label", "i4"), ("key", "u8")])
"""`label` and `key` are free for each reader's own use. An episode has those of its first step."""
REWARD = np.dtype([*_STEP, ("reward", "f8"), ("id", "u4"), ("terminated", "?"), ("truncated", "?")])
NO_STEP = 2**32 - 1
"""The step of a reward that is a whole episode's return."""


def hashes(texts: Iterable[str]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, map(str.encode, texts)), np.uint64)


def hashed(column: pa.ChunkedArray) -> Array:
    """0 where the text is null."""
    coded = column.combine_chunks().dictionary_encode()
    texts = coded.dictionary.cast(pa.binary()).to_numpy(zero_copy_only=False)
    known = np.append(np.fromiter(map(xxh3_64_intdigest, texts), np.uint64), np.uint64(0))
    codes: Array = known[coded.indices.fill_null(-1).to_numpy()]
    return codes


def decision_rows(table: pa.Table) -> Array:
    rows = _rows(table, DECISION)
    rows["version"] = table["version"].to_numpy()
    return rows


def reward_rows(table: pa.Table) -> Array:
    rows = _rows(table, REWARD)
    for name in "reward", "terminated", "truncated":
        rows[name] = table[name].to_numpy()
    if table["reward_id"].null_count < len(table):
        rows["id"] = hashed(table["reward_id"])
    return rows


def return_rows(returns: Mapping[str, float]) -> Array:
    rows = np.zeros(len(returns), REWARD)
    rows["episode"] = hashes(returns)
    rows["reward"] = list(returns.values())
    rows["step"] = NO_STEP
    rows["terminated"] = True
    return rows


def _rows(table: pa.Table, dtype: np.dtype[np.void]) -> Array:
    rows = np.zeros(len(table), dtype)
    rows["episode"] = hashed(table["episode_id"])
    rows["time"] = microseconds(table)
    rows["step"] = np.minimum(table["step"].to_numpy().astype(np.uint64), NO_STEP - 1)
    return rows


def step_names(rows: Array) -> Array:
    """One number for each episode and step. Hashes are so far apart that this sum sorts like the pair."""
    names: Array = rows["episode"] + rows["step"]
    return names


def by_step(rows: Array) -> tuple[Array, Array]:
    """The indices that sort the rows by episode, step and time, and the positions in them that a retry follows."""
    names = step_names(rows)
    order = np.argsort(names)
    again = np.diff(names[order]) == 0
    tied = np.flatnonzero(np.append(again, False) | np.append(False, again)) if len(rows) else order
    rivals = order[tied]
    order[tied] = rivals[np.lexsort((rivals, rows["time"][rivals], names[rivals]))]
    return order, np.flatnonzero(again)


def last_attempts(decisions: Array) -> Array:
    """The rows that count, in the order of `step_names`: the caller gave up on its earlier attempts."""
    return np.delete(*by_step(decisions))


def run_starts(values: Array) -> Array:
    """Where each run of equal values begins."""
    return np.flatnonzero(np.diff(values, prepend=~values[:1]))


def indices_in(ascending: Array, wanted: Array) -> Array:
    """The index of each wanted value in `ascending`, or -1."""
    if not len(ascending):
        return np.full(len(wanted), -1)
    nearest = np.searchsorted(ascending, wanted).clip(max=len(ascending) - 1)
    return np.where(ascending[nearest] == wanted, nearest, -1)
