"""How rows of the log make episodes: a retry counts once, a step's first reward counts, and a gap spoils an episode.

Ids are hashed to 64 bits, so two of ten million episodes are taken for one about once in 400,000 logs.
"""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from actserve_policy.decisions.reading import microseconds
from actserve_policy.spaces import Array

DECISION_COLUMNS = "time", "episode_id", "step", "version"
REWARD_COLUMNS = "time", "episode_id", "step", "reward", "terminated", "truncated"

_STEP = [("episode", "u8"), ("time", "i8"), ("step", "u4")]
DECISION = np.dtype([*_STEP, ("version", "u4"), ("label", "i4"), ("key", "u8")])
"""`label` and `key` are the reader's own, which an episode takes from its first step."""
REWARD = np.dtype([*_STEP, ("reward", "f8"), ("terminated", "?"), ("truncated", "?")])
_NO_END = 2**32 - 1


class EpisodeState(IntEnum):
    WHOLE = 0
    """It has a decision and a reward for every step from 0 to the one whose reward ended it."""
    GAP = 1
    """It has ended, but a decision or a reward is missing."""
    UNFINISHED = 2


class LoggedEpisodes(NamedTuple):
    """An entry in each array for every episode that has a decision, in the order of `ids`."""

    ids: Array
    states: Array
    returns: Array
    steps: Array
    """How many have a decision."""
    unrewarded: Array
    """Whether its gap is only in its rewards."""
    one_version: Array
    first: Array
    """The `DECISION` of the lowest step."""
    latest: Array
    """The time of the last decision or reward."""


class Assembly(NamedTuple):
    """Episodes, and where their steps are among the rows that they were made from."""

    episodes: LoggedEpisodes
    decision_rows: Array
    """For each step in order, its last attempt: the caller gave up on the earlier ones."""
    reward_rows: Array
    """For each step, its first reward, or -1."""
    owners: Array
    """For each step, its episode's place."""
    retries: Array
    """[2, N] pairs of rows that are attempts at one step."""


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
    return rows


def return_rows(returns: Mapping[str, float]) -> Array:
    """Whole episodes' returns, as rewards that `assemble` gives to each one's last decision."""
    rows = np.zeros(len(returns), REWARD)
    rows["episode"], rows["reward"] = hashes(returns), list(returns.values())
    rows["step"], rows["terminated"] = _NO_END, True
    return rows


def _rows(table: pa.Table, dtype: np.dtype[np.void]) -> Array:
    rows = np.zeros(len(table), dtype)
    rows["episode"], rows["time"] = hashed(table["episode_id"]), microseconds(table)
    rows["step"] = np.minimum(table["step"].to_numpy().astype(np.uint64), _NO_END - 1)
    return rows


def assemble(decisions: Array, rewards: Array, sparse_rewards: bool = False) -> Assembly:
    """With `sparse_rewards`, a step with no reward earned 0. Otherwise its reward was lost, or is yet to come."""
    order, repeats = _by_step(decisions)
    retries = np.stack([order[repeats], order[repeats + 1]])
    attempts = decisions.take(order)
    starts = np.flatnonzero(np.diff(attempts["episode"], prepend=~attempts["episode"][:1]))
    ids, count = attempts["episode"][starts], len(starts)
    one_version = np.minimum.reduceat(attempts["version"], starts) == np.maximum.reduceat(attempts["version"], starts)
    latest = np.maximum.reduceat(attempts["time"], starts)
    owners = np.delete(np.repeat(np.arange(count), np.diff(starts, append=len(order))), repeats)
    order, steps = np.delete(order, repeats), np.delete(attempts["step"], repeats)
    starts -= np.searchsorted(repeats, starts)

    reward_order = first_rewards(rewards)
    earners = places(ids, rewards["episode"][reward_order])
    reward_order, earners = reward_order[earners >= 0], earners[earners >= 0]
    earned = rewards.take(reward_order)
    totals = earned["step"] == _NO_END
    earned["step"][totals] = np.maximum.reduceat(steps, starts)[earners[totals]]

    last, ends = np.full(count, _NO_END), earned["terminated"] | earned["truncated"]
    np.minimum.at(last, earners[ends], earned["step"][ends].astype(np.int64))
    in_time, within = earned["step"] <= last[earners], steps <= last[owners]
    reward_order, earners, earned = reward_order[in_time], earners[in_time], earned.compress(in_time)
    np.maximum.at(latest, earners, np.ascontiguousarray(earned["time"]))
    decided, rewarded = np.bincount(owners[within], minlength=count), np.bincount(earners, minlength=count)
    unrewarded = (decided > last) & (rewarded <= last) & (not sparse_rewards)
    gap = (decided <= last) | unrewarded
    states = np.where(
        last == _NO_END, EpisodeState.UNFINISHED, np.where(gap, EpisodeState.GAP, EpisodeState.WHOLE)
    ).astype(np.uint8)
    returns = np.bincount(earners, earned["reward"], count)
    episodes = LoggedEpisodes(ids, states, returns, decided, unrewarded, one_version, decisions[order[starts]], latest)

    owners = owners[within]
    found = places(step_names(earned), ids[owners] + steps[within])
    return Assembly(episodes, order[within], np.append(reward_order, -1)[found], owners, retries)


def last_attempts(decisions: Array) -> Array:
    """The rows that count, in the order of `step_names`."""
    return np.delete(*_by_step(decisions))


def first_rewards(rewards: Array) -> Array:
    """The rows that count, in the order of `step_names`."""
    order, repeats = _by_step(rewards)
    return np.delete(order, repeats + 1)


def step_names(rows: Array) -> Array:
    """One number for episode and step. Hashes lie so far apart that the sum sorts as the pair would."""
    names: Array = rows["episode"] + rows["step"]
    return names


def places(ascending: Array, wanted: Array) -> Array:
    """Where each wanted value is, or -1."""
    if not len(ascending):
        return np.full(len(wanted), -1)
    nearest = np.searchsorted(ascending, wanted).clip(max=len(ascending) - 1)
    return np.where(ascending[nearest] == wanted, nearest, -1)


def _by_step(rows: Array) -> tuple[Array, Array]:
    """The rows in the order of episode, step and time, and the places in it whose step comes again in the next."""
    names = step_names(rows)
    order = np.argsort(names)
    again = np.diff(names[order]) == 0
    tied = np.flatnonzero(np.append(again, False) | np.append(False, again)) if len(rows) else order
    rivals = order[tied]
    order[tied] = rivals[np.lexsort((rivals, rows["time"][rivals], names[rivals]))]
    return order, np.flatnonzero(again)
