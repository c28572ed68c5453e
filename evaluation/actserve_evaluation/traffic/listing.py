"""Lists logged decisions with their probabilities and values, recomputed by the version that made them."""

import logging
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import pyarrow as pa

from actserve_policy.decisions.columns import from_column, masks_from_column
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.records import IMPORTED_VERSION
from actserve_policy.decisions.selecting import Selection, select_decisions
from actserve_policy.errors import BrokenBundle, NotFound
from actserve_policy.local import LocalPolicy
from actserve_policy.query import Query
from actserve_policy.store import Store

COLUMNS = (
    *("time", "version", "episode_id", "step", "episode_key", "chosen_by", "evaluation"),
    *("observation", "mask", "action", "action_name", "sampled", "log_prob", "seed", "epsilon", "state", "digest"),
)
ROWS_AT_ONCE = 8192
_DETAILS = pa.schema(
    {"probabilities": pa.list_(pa.float64()), "q_values": pa.list_(pa.float64()), "value": pa.float64()}
)

logger = logging.getLogger(__name__)


def list_decisions(log: DecisionLog, store: Store, selection: Selection | None = None) -> Iterator[pa.Table]:
    """Tables of decisions, oldest first, each with its reward, and with `probabilities`, `q_values` and `value`.

    Those three are null where the model gives none, or the store no longer has that model.
    """
    has_warned = False

    @lru_cache(4)
    def load(version: int, digest: str) -> LocalPolicy | None:
        nonlocal has_warned
        if version == IMPORTED_VERSION:
            return None
        try:
            return store.open(log.name, version, digest)
        except (NotFound, BrokenBundle) as error:
            if not has_warned:
                logger.warning("probabilities and values need the model that answered, from `models=`: %s", error)
            has_warned = True
            return None

    for table in sliced(select_decisions(log, COLUMNS, selection or Selection(), store.reward_rules(log.name))):
        numbered = table.select(["version", "digest"]).append_column("row", pa.array(np.arange(len(table))))
        models = numbered.group_by(["version", "digest"], use_threads=False).aggregate([("row", "list")])
        parts = [
            _details(load(model["version"], model["digest"]), table.take(model["row_list"]))
            for model in models.to_pylist()
        ]
        details = pa.concat_tables(parts).take(np.argsort(models["row_list"].combine_chunks().flatten()))
        for name in details.column_names:
            table = table.append_column(name, details[name])
        yield table


def sliced(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    return (table.slice(start, ROWS_AT_ONCE) for table in tables for start in range(0, len(table), ROWS_AT_ONCE))


def logged_query(policy: LocalPolicy, rows: pa.Table) -> Query:
    """Asks for the greedy actions at the rows' observations, under their masks."""
    return Query(from_column(policy.info.observation_space, rows["observation"]), masks_from_column(rows["mask"]))


def _details(policy: LocalPolicy | None, rows: pa.Table) -> pa.Table:
    columns = [pa.nulls(len(rows), field.type) for field in _DETAILS]
    if policy:
        query = logged_query(policy, rows)
        query.details = True
        if policy.info.epsilon is not None:
            query.epsilon = rows["epsilon"].fill_null(policy.info.epsilon).to_numpy()
        if policy.info.state:
            query.states = rows["state"].fill_null(b"").to_pylist()
        details = policy.act(query).details
        for i, field in enumerate(_DETAILS):
            if (values := getattr(details, field.name)) is not None:
                flat = pa.array(values.ravel())
                shaped = pa.FixedSizeListArray.from_arrays(flat, values.shape[1]) if values.ndim > 1 else flat
                columns[i] = shaped.cast(field.type)
    return pa.Table.from_arrays(columns, schema=_DETAILS)
