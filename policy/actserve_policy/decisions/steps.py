"""Whole episodes as one table of steps, to learn from.

It is in the order of episode and step, so `step` is 0 where one begins. Beside the columns of decisions that were asked
for, it has `reward`, `terminated`, `truncated` and `last_observation`, which is null unless the reward carried one.
A reward is NaN if its step was imported without one.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.decisions import held_back
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.episodes import Assembly, EpisodeState, Mark, assemble, episode_ids
from actserve_policy.decisions.fit import Tally, WholeLogTally
from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.reading import CLOCK_SKEW, DecisionLog, from_microseconds
from actserve_policy.decisions.records import reward_schema, table_of
from actserve_policy.decisions.rows import (
    DECISION_COLUMNS,
    REWARD_COLUMNS,
    decision_rows,
    indices_in,
    return_rows,
    reward_rows,
)
from actserve_policy.decisions.scanning import EpisodeScan
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array

# An episode's labels.
_EVALUATION = 1
_PASSED_OVER = 2


class NewestEpisodes(NamedTuple):
    steps: pa.Table
    """With no columns if there are none."""
    tally: Tally
    """Of all the log's settled episodes, without evaluation traffic."""
    pending: int
    """How many others may yet finish, or have a window that is still open."""


def step_columns(columns: Sequence[str]) -> dict[Kind, list[str]]:
    decisions = dict.fromkeys([*DECISION_COLUMNS, "evaluation", "action", *columns])
    return {"decisions": list(decisions), "rewards": [*REWARD_COLUMNS, "observation"]}


def reward_table(log: DecisionLog) -> pa.Table:
    """With no rows."""
    return table_of(reward_schema(*log.spaces), 0).select(step_columns(())["rewards"])


def mark_evaluation(table: pa.Table, rows: Array) -> None:
    rows["label"] = _EVALUATION * table["evaluation"].to_numpy()


def assemble_steps(log: DecisionLog, decisions: pa.Table, rewards: Array, rules: RewardRules, horizon: int) -> Assembly:
    """`assemble` for a table of decisions, whose observations and actions show which retries disagree."""
    return _with_doubts(log, decisions, assemble(_marked_rows(decisions), rewards, rules, horizon))


def steps_of(assembly: Assembly, chosen: Array, decisions: pa.Table, rewards: pa.Table) -> pa.Table:
    """The steps of the `chosen` episodes, oldest episode first."""
    steps = assembly.steps
    kept = np.flatnonzero(chosen[steps.owners])
    kept = kept[np.argsort(assembly.episodes.first["time"][steps.owners[kept]], kind="stable")]
    table = decisions.take(steps.decision_rows[kept])
    # Where each decision is an episode, callers may still count their steps.
    numbers = kept - np.searchsorted(steps.owners, steps.owners[kept])
    table = table.set_column(table.column_names.index("step"), table.field("step"), pa.array(numbers))
    for name, column in ("reward", steps.rewards), ("terminated", steps.terminated), ("truncated", steps.truncated):
        table = table.append_column(name, pa.array(column[kept]))
    rows = steps.reward_rows[kept]
    return table.append_column("last_observation", rewards["observation"].take(pa.array(rows, mask=rows < 0)))


def newest_episodes(
    log: DecisionLog,
    columns: Sequence[str],
    most_steps: int | None = None,
    *,
    rules: RewardRules,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    leave_out: Callable[[pa.Table], Array] | None = None,
    imported: bool = True,
) -> NewestEpisodes:
    """The newest whole episodes, up to the one that reaches `most_steps`.

    `returns` holds whole returns by episode id. Each is then its episode's only reward, and terminates it.
    `leave_out` gets decisions with `sampled` and `held_back.COLUMNS`, and says of each whether to pass over an episode
    that it begins.
    """

    def annotate(table: pa.Table, rows: Array) -> None:
        mark_evaluation(table, rows)
        if leave_out:
            rows["label"][(rows["label"] == 0) & leave_out(table)] = _PASSED_OVER

    scanned = ["evaluation", *(("sampled", *held_back.COLUMNS) if leave_out else ())]
    scan = EpisodeScan(log, scanned, annotate, rules, since=since, returns=returns, imported=imported)
    counted = WholeLogTally()
    passed_over = 0
    kept = np.zeros(0, [("id", "u8"), ("start", "i8"), ("steps", "i8")])
    for part in scan:
        part = part.where(part.first["label"] != _EVALUATION)
        counted.add(part)
        whole = part.states == EpisodeState.WHOLE
        chosen = whole & (part.first["label"] != _PASSED_OVER)
        passed_over += int(np.count_nonzero(whole & ~chosen))
        episodes_of_part = np.rec.fromarrays([part.ids, part.first["time"], part.steps], kept.dtype)
        kept = np.concatenate([kept, episodes_of_part[chosen]])
        if most_steps is not None:
            kept = kept.take(np.argsort(-kept["start"]))
            kept = kept[kept["steps"].cumsum() - kept["steps"] < most_steps]
    tally, pending = counted.result()
    tally += Tally(passed_over=passed_over)
    if not len(kept):
        return NewestEpisodes(pa.table({}), tally, pending)

    ids = np.sort(kept["id"])
    start = from_microseconds(kept["start"].min()) - CLOCK_SKEW
    naming = rules if returns is None else RewardRules()

    def kept_rows(kind: Kind, rows_of: Callable[[pa.Table], Array], empty: list[pa.Table]) -> pa.Table:
        batches = log.batches(kind, step_columns(columns)[kind], max(start, since or start))
        tables = [table.filter(indices_in(ids, episode_ids(rows_of(table), naming)) >= 0) for table in batches]
        return pa.concat_tables(tables or empty)

    decisions = kept_rows("decisions", decision_rows, [])
    rewards = kept_rows("rewards", reward_rows, [reward_table(log)]) if returns is None else reward_table(log)
    assembly = scan.assemble(_marked_rows(decisions), reward_rows(rewards) if returns is None else return_rows(returns))
    episodes = _with_doubts(log, decisions, assembly).episodes
    whole = episodes.states == EpisodeState.WHOLE
    doubtful = Tally.of(episodes.where(episodes.states == EpisodeState.GAP))
    tally += Tally(gaps=doubtful.gaps, reused=doubtful.reused)
    return NewestEpisodes(steps_of(assembly, whole, decisions, rewards), tally, pending)


def _marked_rows(decisions: pa.Table) -> Array:
    rows = decision_rows(decisions)
    mark_evaluation(decisions, rows)
    return rows


def _with_doubts(log: DecisionLog, decisions: pa.Table, assembly: Assembly) -> Assembly:
    """Retries that got different actions make a gap, as nobody knows which action was taken. If their observations
    differ too, the episode's id was used twice."""
    if not assembly.retries.size:
        return assembly
    episodes = assembly.episodes
    for name, space in zip(("observation", "action"), log.spaces, strict=True):
        if name in decisions.column_names:
            first, second = (from_column(space, decisions[name].take(side)) for side in assembly.retries)
            unlike = [
                (one != other).reshape(len(one), -1).any(axis=1) for one, other in zip(first, second, strict=True)
            ]
            doubtful = assembly.retried[np.any(unlike, axis=0)]
            episodes.states[doubtful[episodes.states[doubtful] == EpisodeState.WHOLE]] = EpisodeState.GAP
            if name == "observation":
                episodes.marks[doubtful] |= np.uint8(Mark.REUSED)
    return assembly
