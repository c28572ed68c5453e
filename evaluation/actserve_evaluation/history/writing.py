"""Writes a source's rows to a log. Killed at any moment, it can be run again, and adds only what is missing."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actserve_evaluation.history.plan import Plan
from actserve_evaluation.history.rows import Rows, Source
from actserve_policy.decisions.chosen_by import ChosenBy
from actserve_policy.decisions.columns import to_column
from actserve_policy.decisions.imports import Import, Layout, add_import
from actserve_policy.decisions.keys import Kind
from actserve_policy.decisions.reading import DecisionLog, from_microseconds, in_microseconds
from actserve_policy.decisions.records import (
    IMPORTED_VERSION,
    TIME_TYPE,
    FileNamer,
    decision_schema,
    encode,
    reward_schema,
    table_of,
)
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Discrete


class Imported(NamedTuple):
    layout: Layout
    rows: int
    """The file's rows."""
    episodes: int
    added: int
    """The rows that the log lacked."""
    erased: int
    """The rows that were left out, as their key or episode has been erased."""
    has_rewards: bool
    has_probabilities: bool


def write(source: Source, file_name: str, log: DecisionLog, earlier: list[Import]) -> Imported:
    record = next((record for record in earlier if record.digest == source.digest), None)
    if record and record.columns != source.columns:
        raise InvalidInput(
            f"it was imported into {log.name} with other columns ({_options(record.columns)}), and would count twice."
            f" Import it under another name, or first delete {log.blobs.location}/{log.name}, with all that it holds"
        )
    plan = Plan(source, log, earlier)
    if record is None:
        record = Import(
            file=file_name,
            digest=source.digest,
            time=datetime.now(UTC),
            columns=source.columns,
            rows=plan.rows,
            rows_hash=plan.rows_hash,
            layout=source.layout,
        )
        add_import(log, earlier, record)
    writer = _Writer(log, source.layout, record, plan)
    for rows in source.rows():
        writer.write(rows)
    return Imported(
        layout=source.layout,
        rows=plan.rows,
        episodes=int(np.count_nonzero(plan.is_last)),
        added=writer.added,
        erased=writer.erased,
        has_rewards=rows.rewards is not None,
        has_probabilities=rows.log_probs is not None,
    )


class _Writer:
    def __init__(self, log: DecisionLog, layout: Layout, record: Import, plan: Plan) -> None:
        self._log = log
        self._layout = layout
        self._record = record
        self._plan = plan
        self._namer = FileNamer()
        self._start = 0
        self.added = 0
        self.erased = 0

    def write(self, rows: Rows) -> None:
        plan = self._plan
        span = slice(self._start, self._start + len(rows.lines))
        self._start = span.stop
        times = rows.times
        if times is None:  # the file's order is all that is known
            times = in_microseconds(self._record.time) - plan.rows + np.arange(span.start, span.stop)
        shared = {
            "time": pa.array(times, TIME_TYPE),
            "policy": self._log.name,
            "episode_id": rows.episodes or plan.ids(span.start, span.stop),
            "step": plan.steps[span].astype(np.int64),
        }
        decisions = self._decisions(rows, shared, span)
        self._log.erasures.refresh()
        erased = plan.erased[span] | self._log.erasures.erased(decisions)
        # Log files expire by the time in their names, so old history is kept as long as today's traffic.
        file_time = max(datetime.now(UTC), from_microseconds(times.max()))
        # Rewards first: readers pass over one with no decision, but would count a decision with no reward.
        self._store(
            "rewards", self._rewards(rows, shared, span).filter(~erased & ~plan.present["rewards"][span]), file_time
        )
        new = ~erased & ~plan.present["decisions"][span]
        self._store("decisions", decisions.filter(new), file_time)
        self.added += int(np.count_nonzero(new))
        self.erased += int(np.count_nonzero(erased))

    def _decisions(self, rows: Rows, shared: dict[str, Any], span: slice) -> pa.Table:
        layout = self._layout
        names = None
        if isinstance(layout.action_space, Discrete) and layout.action_names:
            names = pa.array(layout.action_names).take(rows.actions[0] - layout.action_space.start)
        return table_of(
            decision_schema(layout.observation_space, layout.action_space),
            len(rows.lines),
            **shared,
            version=IMPORTED_VERSION,
            episode_key=rows.keys,
            observation=to_column(layout.observation_space, rows.observations),
            action=to_column(layout.action_space, rows.actions),
            action_name=names,
            log_prob=rows.log_probs,
            sampled=rows.log_probs is not None,
            digest=self._plan.digests(span.start, span.stop),
            chosen_by=ChosenBy.IMPORT.value,
        )

    def _rewards(self, rows: Rows, shared: dict[str, Any], span: slice) -> pa.Table:
        """An episode's last row terminates it, unless the file says otherwise."""
        is_last = self._plan.is_last[span]
        terminated = is_last if rows.truncated is None else is_last & ~rows.truncated
        if rows.terminated is not None:
            terminated = rows.terminated
        return table_of(
            reward_schema(self._layout.observation_space, self._layout.action_space),
            len(rows.lines),
            **shared,
            reward=rows.rewards,
            terminated=terminated,
            truncated=is_last & ~terminated,
            observation=rows.last_observations,
            imported=True,
        )

    def _store(self, kind: Kind, table: pa.Table, time: datetime) -> None:
        if len(table):
            self._log.blobs.create(self._namer.next(self._log.name, kind, time).key, encode(table))


def _options(columns: dict[str, Any]) -> str:
    spelt = (f"--{option} {value if isinstance(value, str) else ' '.join(value)}" for option, value in columns.items())
    return " ".join(spelt)[:500] or "all of them"
