"""Records decisions. A call only queues the arrays that it has made anyway, and the writer's thread does the rest."""

import random
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from actserve_policy.actions import concatenated, unclipped_space
from actserve_policy.decisions.columns import masks_to_column, to_column
from actserve_policy.decisions.records import decision_schema, table_of
from actserve_policy.description import PolicyInfo
from actserve_policy.local import LocalPolicy
from actserve_policy.query import Decisions, Query
from actserve_policy.spaces import Array, Discrete, flatten
from actserve_policy.store.blobs import Blobs
from actserve_server.core.recent import Recent
from actserve_server.core.routes import InForce, Origin
from actserve_server.metrics.counters import Counters
from actserve_server.recording.share import is_kept
from actserve_server.recording.writer import Writer
from actserve_server.settings import Settings

# What Python needs besides the arrays and texts.
_RUN_BYTES = 1500
_ROW_BYTES = 60
_RECENT_EPISODES = 20_000
_CODED = "policy", "digest", "chosen_by", "episode_key"
"""Built as dictionary arrays, which saves copying their text for each row. The file is the same either way."""


class _ModelRun(NamedTuple):
    """One run of a model. It holds no model, which must be free to leave memory while the log is down."""

    microseconds: int
    info: PolicyInfo
    digest: str
    query: Query
    actions: Any
    log_probs: Array | None
    unclipped_actions: Any
    origins: list[Origin | None]
    rows_of_calls: list[int] | None
    kept: list[bool] | None


class DecisionRecorder:
    def __init__(self, blobs: Blobs, settings: Settings, counters: Counters) -> None:
        self.writer = Writer("decisions", _table, blobs, settings, counters)
        self._percent = settings.decisions_percent
        self._versions = Recent(_RECENT_EPISODES)

    def record(
        self,
        policy: LocalPolicy,
        query: Query,
        decisions: Decisions,
        origins: list[Origin | None],
        rows_of_calls: list[int] | None,
    ) -> None:
        """From any thread. A call that got an error has no origin. Without `rows_of_calls`, each has one row."""
        info = policy.info
        rows = len(query)
        size = _RUN_BYTES + rows * (_ROW_BYTES + policy.states.size)
        for leaf in flatten(info.action_space, decisions.actions):
            size += 3 * leaf.nbytes
        size += sum([leaf.nbytes for leaf in query.observations]) + (0 if query.masks is None else query.masks.nbytes)
        size += sum([len(origin.episode_key) for origin in origins if origin])
        if query.episode_ids:
            size += sum(map(len, query.episode_ids))
            self._versions.set(zip(repeat(info.name), query.episode_ids[-_RECENT_EPISODES:]), info.version)
        kept = self._kept(query, origins, rows_of_calls) if self._percent < 100 or None in origins else None
        if count := rows if kept is None else sum(kept):
            run = _ModelRun(
                microseconds=time.time_ns() // 1000,
                info=info,
                digest=policy.digest,
                query=query,
                actions=decisions.actions,
                log_probs=decisions.log_probs,
                unclipped_actions=decisions.unclipped_actions,
                origins=origins,
                rows_of_calls=rows_of_calls,
                kept=kept,
            )
            if not self.writer.add(info, run, count, size):
                self.writer.count_dropped(info.name, count)

    def versions_of(self, name: str, episode_ids: Iterable[str]) -> list[int]:
        """The version that last answered each episode on this worker, or 0 if that is not remembered."""
        return self._versions.get(zip(repeat(name), episode_ids))

    def _kept(self, query: Query, origins: list[Origin | None], rows_of_calls: list[int] | None) -> list[bool]:
        answered = np.repeat([origin is not None for origin in origins], rows_of_calls or 1).tolist()
        if query.episode_ids is None:
            return [row and random.random() < self._percent / 100 for row in answered]
        return [
            row and is_kept(episode, self._percent) for row, episode in zip(answered, query.episode_ids, strict=True)
        ]


def _table(info: PolicyInfo, runs: list[_ModelRun]) -> pa.Table:
    schema = decision_schema(info.observation_space, info.action_space)
    for name in _CODED:
        schema = schema.set(schema.get_field_index(name), pa.field(name, pa.dictionary(pa.int32(), pa.string())))
    alike: defaultdict[Hashable, list[_ModelRun]] = defaultdict(list)
    for run in runs:
        alike[run.info.version, run.digest, run.query.form].append(run)
    tables = [_table_of_one_form(schema, group) for group in alike.values()]
    return pa.concat_tables(tables).sort_by("time") if len(tables) > 1 else tables[0]


def _table_of_one_form(schema: pa.Schema, runs: list[_ModelRun]) -> pa.Table:
    info = runs[0].info
    space = info.action_space
    query = Query.merged([run.query for run in runs])
    sizes = [len(run.query.observations[0]) for run in runs]
    actions = concatenated(space, [run.actions for run in runs])
    columns: dict[str, Any] = {
        "time": np.repeat([run.microseconds for run in runs], sizes),
        "policy": info.name,
        "version": info.version,
        "digest": runs[0].digest,
        "episode_id": query.episode_ids,
        "observation": to_column(info.observation_space, query.observations),
        "action": to_column(space, actions),
        "state": query.states if info.state else None,
    }
    if query.masks is not None:
        columns["mask"] = masks_to_column(query.masks)
    if info.action_names and isinstance(space, Discrete):
        columns["action_name"] = pa.array(info.action_names).take(actions[0] - space.start)
    if (steps := query.episode_steps if query.steps is None else query.steps) is not None:
        columns["step"] = np.asarray(steps, np.uint64).view(np.int64)
    if query.steps is not None:
        epsilon = info.epsilon if query.epsilon is None else query.epsilon
        columns |= {"sampled": True, "seed": np.asarray(query.seeds, np.uint64), "epsilon": epsilon}
    if runs[0].log_probs is not None:
        columns["log_prob"] = np.concatenate([run.log_probs for run in runs])
    if runs[0].unclipped_actions is not None:
        unclipped = concatenated(space, [run.unclipped_actions for run in runs])
        columns["unclipped_action"] = to_column(unclipped_space(space), unclipped)
    table = table_of(schema, len(query), **columns, **_origin_columns(schema, runs))
    if any(run.kept for run in runs):
        table = table.filter([*chain.from_iterable(run.kept or [True] * len(run.query) for run in runs)])
    return table


def _origin_columns(schema: pa.Schema, runs: list[_ModelRun]) -> dict[str, pa.Array]:
    """Calls have few distinct origins, so each is converted once."""
    distinct: dict[Origin | None, int] = {}
    index = np.array([distinct.setdefault(origin, len(distinct)) for run in runs for origin in run.origins])
    if runs[0].rows_of_calls:
        index = index.repeat([rows for run in runs for rows in run.rows_of_calls or ()])
    keys, evaluations, chosen_by, in_force = zip(*[origin or Origin() for origin in distinct], strict=True)
    values = {"episode_key": [key or None for key in keys], "evaluation": evaluations, "chosen_by": chosen_by}
    values |= dict(zip(InForce._fields, zip(*in_force, strict=True), strict=True))
    return {name: pa.array(column, schema.field(name).type).take(index) for name, column in values.items()}
