"""Q-tables in memory: an array, a list of rows, or a mapping keyed by state, or by state and action."""

import re
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from actserve_policy.bundle import TABLE
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.models.table import MAX_ENTRIES, StateIndex, dumps
from actserve_policy.spaces import Array, Discrete, Space, Tuple
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.tables.files import Pairs
from actserve_trainer.importing.tables.keys import action_number, state_and_action, state_row

_TABLE_NAME = re.compile(r"q([_ -]?(table|values))?", re.IGNORECASE)


def convert_table(table: Any, given: ImportOptions) -> Converted:
    if isinstance(table, Mapping):
        table = Pairs(table.items())
    if isinstance(table, Pairs) and (entry := _table_entry(table)) is not None:
        return convert_table(entry, given)
    if not isinstance(table, list | tuple | np.ndarray) or getattr(table, "ndim", 1) == 0:
        raise InvalidInput(f"the table is {brief(table)}, but a list of rows or an object keyed by state is needed")
    if len(table) == 0:
        raise InvalidInput("the table is empty")
    space, q_values = _keyed(table, given) if isinstance(table, Pairs) else _dense(table, given)
    index = StateIndex(space)
    return Converted(
        algorithm="q-table",
        observation_space=space,
        action_space=given.action_space or Discrete(q_values.shape[1]),
        output="q_values",
        model=(TABLE, dumps(q_values)),
        forward=lambda observations: {"q_values": q_values[index(observations)]},
    )


def _table_entry(pairs: Pairs) -> Any:
    """The table in a bundle's own file, or in a dict that also holds the settings of training. Otherwise None."""
    named = [value for key, value in pairs if isinstance(key, str) and _TABLE_NAME.fullmatch(key)]
    if len(named) == 1:
        return named[0]
    tables = [key for key, value in pairs if isinstance(key, str) and isinstance(value, np.ndarray) and value.ndim > 1]
    if tables:
        raise InvalidInput(
            f"this is no table keyed by state, but a dict with a whole array under {brief(tables[0])}. If that is the"
            ' Q-table, save it alone, or under the key "q_table"'
        )
    return None


def _dense(table: Any, given: ImportOptions) -> tuple[Space, Array]:
    array = _numbers(table, (f"row {i}" for i in range(len(table))))
    if array.ndim < 2:
        raise InvalidInput(f"the table has shape {list(array.shape)}, but a row of Q-values for each state is needed")
    axes = tuple(map(Discrete, array.shape[:-1]))
    space = given.observation_space or (axes[0] if len(axes) == 1 else Tuple(axes))
    index = StateIndex(space)
    actions = _action_count(given, index, array.shape[-1])
    shapes = dict.fromkeys([(index.states, actions), (*index.counts, actions)])
    if array.shape not in shapes:
        raise InvalidInput(
            f"the table has shape {list(array.shape)}, but the spaces need {' or '.join(str(list(s)) for s in shapes)}:"
            " a row for each state, and a column for each action"
        )
    return space, array.reshape(-1, actions)


def _keyed(pairs: Pairs, given: ImportOptions) -> tuple[Space, Array]:
    """What is left out gets zeros, as in the `defaultdict` that such a table comes from."""
    keys = [str(key) for key, _ in pairs]
    entries = [entry for _, entry in pairs]
    first_action = given.action_space.start if isinstance(given.action_space, Discrete) else 0
    by_action = all(isinstance(entry, Real) for entry in entries)
    if by_action:
        printed, chosen = zip(*(state_and_action(key, given) for key in keys), strict=True)
        columns = np.array(chosen)[:, None] - first_action
        rows = [[entry] for entry in entries]
    else:
        printed = tuple(keys)
        rows = [_row(key, entry, first_action, given) for key, entry in zip(keys, entries, strict=True)]
    space = given.observation_space or _counted_states(printed)
    index = StateIndex(space)
    values = _numbers(rows, (f"state {brief(key)}" for key in keys))
    actions = _action_count(given, index, max(1, int(columns.max()) + 1) if by_action else values.shape[-1])
    if not by_action:
        if values.shape[1:] != (actions,):
            raise InvalidInput(f"state {brief(keys[0])} has {brief(rows[0])}, but {actions} Q-values are needed")
        columns = np.arange(actions)[None]
    elif len(outside := np.flatnonzero((columns < 0) | (columns >= actions))):
        raise InvalidInput(f"the key {brief(keys[outside[0]])} ends in none of the {actions} actions")
    entries_at = np.array([state_row(state, space, index) for state in printed])[:, None] * actions + columns
    q_values = np.zeros(index.states * actions)
    q_values[entries_at] = values
    if len(overwritten := np.flatnonzero((q_values[entries_at] != values).any(axis=1))):
        first = overwritten[0]
        last = np.flatnonzero(entries_at[:, 0] == entries_at[overwritten[0], 0])[-1]
        raise InvalidInput(f"{brief(keys[first])} and {brief(keys[last])} are the same state, with different Q-values")
    return space, q_values.reshape(-1, actions)


def _counted_states(printed: Iterable[str]) -> Discrete:
    """Keys that count from 0 with no gap are an array's row numbers."""
    states = {state.strip("()[] ") for state in printed}
    if len(states) < 2 or states != set(map(str, range(len(states)))):
        raise InvalidInput(
            "a table keyed by state does not say which states there are: pass `env=`, or `observation_space=`"
        )
    return Discrete(len(states))


def _row(key: str, row: Any, first_action: int, given: ImportOptions) -> Any:
    """A state's Q-values, which may themselves be keyed by action."""
    if isinstance(row, Pairs | Mapping):
        by_action = {action_number(str(action), given): value for action, value in dict(row).items()}
        actions = range(first_action, first_action + len(row))
        if by_action.keys() == set(actions):
            return [by_action[action] for action in actions]
    elif isinstance(row, list | tuple | np.ndarray):
        return row
    raise InvalidInput(f"state {brief(key)} has {brief(row)}, but a list with a Q-value for each action is needed")


def _action_count(given: ImportOptions, index: StateIndex, columns: int) -> int:
    space = given.action_space or Discrete(columns)
    if not isinstance(space, Discrete):
        raise InvalidInput(f"a Q-table needs Discrete actions, but the action space is ({space})")
    if index.states * space.n > MAX_ENTRIES:
        raise InvalidInput(f"{index.states:,} states of {space.n} actions pass the limit of {MAX_ENTRIES:,}")
    return space.n


def _numbers(rows: Any, labels: Iterable[str]) -> Array:
    """The rows as float64, or an error that names the first one at fault."""
    array = _as_numbers(rows)
    if array is not None and np.isfinite(array).all():
        return array
    first = None
    for label, row in zip(labels, rows, strict=True):
        values = _as_numbers(row)
        if values is None:
            raise InvalidInput(f"{label} is {brief(row)}, but only numbers, in rows of equal length, fit")
        if not np.isfinite(values).all():
            raise InvalidInput(f"{label} holds {values[~np.isfinite(values)][0]}, but Q-values must be finite")
        first = first or (label, values.shape)
        if values.shape != first[1]:
            raise InvalidInput(
                f"the table is ragged: {label} has shape {list(values.shape)}, but {first[0]} has {list(first[1])}"
            )
    raise InvalidInput("the table must hold numbers alone")


def _as_numbers(values: Any) -> Array | None:
    try:
        array = np.asarray(values)
    except ValueError:
        return None
    return array.astype(np.float64, copy=False) if array.dtype.kind in "iuf" else None
