"""An episode's id and a step, which together name a decision."""

from typing import Any

import numpy as np

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.numbers import counter, counters
from actserve_policy.query import Query

MAX_LENGTH = 256


def checked_id(value: Any, field: str = "episode_id") -> str:
    if isinstance(value, str) and 0 < len(value) <= MAX_LENGTH and value.isprintable():
        return value
    came = "missing" if value is None else brief(value)
    raise InvalidInput(f"{field} is {came}, but text of 1 to {MAX_LENGTH} printable characters is needed")


def identified(query: Query, episode_ids: Any, steps: Any) -> Query:
    """Sets the query's episode ids and steps, unless both are None. A `single` query takes one id and one step."""
    if episode_ids is None or steps is None:
        if episode_ids is steps:
            return query
        ids, step = ("episode_id", "step") if query.single else ("episode_ids", "steps")
        given, missing = (ids, step) if steps is None else (step, ids)
        raise InvalidInput(f"{given} came without {missing}, but it takes both to name a decision")
    if query.single:
        query.episode_ids = [checked_id(episode_ids)]
        query.episode_steps = [counter(steps, "step")]
    else:
        query.episode_ids = _ids(episode_ids, len(query))
        query.episode_steps = counters(steps, len(query), "steps")
    return query


def _ids(values: Any, rows: int) -> list[str]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, list | tuple) or len(values) != rows:
        came = f"has {len(values)} items" if isinstance(values, list | tuple) else f"is {brief(values)}"
        raise InvalidInput(f"episode_ids {came}, but a list of {rows} is needed, one per observation")
    return [checked_id(value, "one of episode_ids") for value in values]
