"""Whole episodes as one table of steps, to learn from.

It is in the order of episode and step, so `step` is 0 where one begins. Beside the columns of decisions that were asked
for, it has `reward`, `terminated`, `truncated` and `last_observation`, which is null unless the reward carried one.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions import episodes
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.episodes import DECISION_COLUMNS, REWARD_COLUMNS, Assembly, EpisodeState
from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.reading import CLOCK_SKEW, DecisionLog, from_microseconds
from actserve_policy.decisions.records import reward_schema, table_of
from actserve_policy.decisions.scanning import scan_episodes
from actserve_policy.spaces import Array


class Counts(NamedTuple):
    """Of episodes, without evaluation traffic."""

    whole: int = 0
    gaps: int = 0
    unfinished: int = 0

    def plus(self, states: Array) -> "Counts":
        return Counts(*(np.bincount(states, minlength=len(EpisodeState)) + self).tolist())


def step_columns(columns: Sequence[str]) -> dict[Kind, list[str]]:
    decisions = dict.fromkeys([*DECISION_COLUMNS, "evaluation", "action", *columns])
    return {"decisions": list(decisions), "rewards": [*REWARD_COLUMNS, "observation"]}


def reward_table(log: DecisionLog, rows: int = 0, **columns: object) -> pa.Table:
    return table_of(reward_schema(*log.spaces), rows, **columns).select(step_columns(())["rewards"])


def mark_evaluation(table: pa.Table, rows: Array) -> None:
    rows["label"] = table["evaluation"].to_numpy()


def assemble_steps(log: DecisionLog, decisions: pa.Table, rewards: Array, sparse_rewards: bool) -> Assembly:
    """Two attempts at a step that gave different actions are a gap too: nobody knows which of them was taken."""
    rows = episodes.decision_rows(decisions)
    mark_evaluation(decisions, rows)
    assembly = episodes.assemble(rows, rewards, sparse_rewards)
    if assembly.retries.size:
        first, second = (from_column(log.spaces[1], decisions["action"].take(side))[0] for side in assembly.retries)
        doubtful = assembly.retries[0, (first != second).reshape(len(first), -1).any(axis=1)]
        found = assembly.episodes
        found.states[np.isin(found.ids, rows["episode"][doubtful]) & (found.states == EpisodeState.WHOLE)] = (
            EpisodeState.GAP
        )
    return assembly


def steps_of(assembly: Assembly, chosen: Array, decisions: pa.Table, rewards: pa.Table) -> pa.Table:
    """The steps of the `chosen` episodes, oldest episode first."""
    steps = np.flatnonzero(chosen[assembly.owners])
    steps = steps[np.argsort(assembly.episodes.first["time"][assembly.owners[steps]], kind="stable")]
    found = assembly.reward_rows[steps]
    earned = rewards.take(pa.array(found, mask=found < 0))
    table = decisions.take(assembly.decision_rows[steps])
    for name, missing in ("reward", 0.0), ("terminated", False), ("truncated", False):
        table = table.append_column(name, earned[name].fill_null(missing))
    return table.append_column("last_observation", earned["observation"])


def newest_episodes(
    log: DecisionLog,
    columns: Sequence[str],
    most_steps: int | None = None,
    *,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    sparse_rewards: bool = False,
) -> tuple[pa.Table, Counts]:
    """The newest whole episodes, up to the one that reaches `most_steps`, and the counts of all the log's episodes.

    `returns` holds whole returns by episode id. Each is then its episode's only reward, and terminates it.
    """
    counts, kept = Counts(), np.zeros(0, [("id", "u8"), ("start", "i8"), ("steps", "i8")])
    for part in scan_episodes(
        log, ["evaluation"], mark_evaluation, since=since, returns=returns, sparse_rewards=sparse_rewards
    ):
        served = part.first["label"] == 0
        counts = counts.plus(part.states[served])
        whole = np.rec.fromarrays([part.ids, part.first["time"], part.steps], kept.dtype)
        kept = np.concatenate([kept, whole[served & (part.states == EpisodeState.WHOLE)]])
        if most_steps is not None:
            kept = kept.take(np.argsort(-kept["start"]))
            kept = kept[kept["steps"].cumsum() - kept["steps"] < most_steps]
    if not len(kept):
        return pa.table({}), counts
    ids, start, names = np.sort(kept["id"]), from_microseconds(kept["start"].min()), step_columns(columns)

    def rows_of(kind: Kind, since: datetime | None) -> pa.Table:
        batches = log.batches(kind, names[kind], since)
        return pa.concat_tables(t.filter(episodes.places(ids, episodes.hashed(t["episode_id"])) >= 0) for t in batches)

    start = max(start - CLOCK_SKEW, since) if since else start - CLOCK_SKEW
    decisions = rows_of("decisions", start)
    if returns is None:
        rewards = rows_of("rewards", start)
        reward_rows = episodes.reward_rows(rewards)
    else:
        rewards = reward_table(log, len(returns), reward=list(returns.values()), terminated=True)
        reward_rows = episodes.return_rows(returns)
    assembly = assemble_steps(log, decisions, reward_rows, sparse_rewards=True)  # the scan found none lost
    doubtful = int(np.count_nonzero(assembly.episodes.states))
    counts = counts._replace(whole=counts.whole - doubtful, gaps=counts.gaps + doubtful)
    return steps_of(assembly, assembly.episodes.states == EpisodeState.WHOLE, decisions, rewards), counts
