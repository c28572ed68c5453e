"""Logged steps, with the target policy's probabilities at each. The target is the version being estimated."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.actions import unclipped_space
from actserve_policy.decisions.columns import from_column, masks_from_column
from actserve_policy.decisions.held_back import units
from actserve_policy.local import LocalPolicy
from actserve_policy.query import Query
from actserve_policy.spaces import Array, Box, Space, byte_count, choices, flatten, leaves, mask_size

COLUMNS = "observation", "mask", "unclipped_action", "log_prob", "episode_key"
"""The decision columns that `judged_steps` reads."""
_MOST_ROWS = 8192
_MOST_BYTES = 2**24


class JudgedSteps(NamedTuple):
    """Whole episodes end to end, with a row in each array for every step."""

    numbers: Array
    """The step's number in its episode, from 0."""
    units: Array
    """A hash of the episode key. Episodes that share one are not independent."""
    rewards: Array
    logged_log_probs: Array
    target_log_probs: Array
    """The target's log-probability of the logged action."""
    picks: Array
    """[N, discrete parts] the logged action, as columns of the action mask."""
    probabilities: Array
    """[N, mask columns] the target's probability of each choice."""


def rows_by_number(numbers: Array) -> list[Array]:
    """The indices where `numbers` is 0, those where it is 1, and so on."""
    return np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])


def judged_steps(policy: LocalPolicy, table: pa.Table, observations: list[Array], sample: bool) -> JudgedSteps:
    space = policy.info.action_space
    numbers = table["step"].to_numpy()
    drawn = pc.coalesce(table["unclipped_action"], table["action"].cast(table["unclipped_action"].type))
    actions = from_column(unclipped_space(space), drawn)
    masks = masks_from_column(table["mask"])
    if masks is None:
        masks = policy.inputs.masks(None, observations)

    log_probs = np.empty(len(table))
    probabilities = np.zeros((len(table), mask_size(space)), np.float32)
    # With memory, a step needs the state that the version would have had after the logged steps before it.
    states = np.full(len(table), b"", object) if policy.info.state else None
    at_once = min(_MOST_ROWS, _MOST_BYTES // byte_count(policy.info.observation_space) + 1)
    for same_step in [np.arange(len(table))] if states is None else rows_by_number(numbers):
        for rows in np.array_split(same_step, len(same_step) // at_once + 1):
            query = Query([leaf[rows] for leaf in observations], None if masks is None else masks[rows], details=sample)
            if states is not None:
                query.states = np.where(numbers[rows] > 0, states[rows - 1], states[rows]).tolist()
                states[rows[numbers[rows] > 0] - 1] = b""
            log_probs[rows] = policy.log_probs(query, [leaf[rows] for leaf in actions], sampled=sample)
            decisions = policy.act(query)
            if states is not None:
                states[rows] = np.array(decisions.states, object)
            if decisions.details is None:
                probabilities[rows[:, None], _picks(space, flatten(space, decisions.actions))] = 1
            elif decisions.details.probabilities is not None:
                probabilities[rows] = decisions.details.probabilities
    return JudgedSteps(
        numbers=numbers,
        units=units(table),
        rewards=table["reward"].to_numpy(),
        logged_log_probs=table["log_prob"].to_numpy(),
        target_log_probs=log_probs,
        picks=_picks(space, actions),
        probabilities=probabilities,
    )


def _picks(space: Space, actions: list[Array]) -> Array:
    rows = len(actions[0])
    pairs = zip(leaves(space), actions, strict=True)
    parts = [values.reshape(rows, -1) for (_, leaf), values in pairs if not isinstance(leaf, Box)]
    counts, starts = choices(space)
    offsets = np.cumsum([0, *counts])[:-1] - np.array(starts, int)
    picks: Array = np.hstack([np.zeros((rows, 0), int), *parts]) + offsets
    return picks
