"""An environment as arrays, where its transition table is known to be the whole task."""

from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.checking import instances_differ
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Discrete
from actserve_trainer.envs.task import Task

_DESCRIBED_BY_P = {"CliffWalkingEnv", "FrozenLakeEnv", "TaxiEnv"}


class Transitions(NamedTuple):
    """The outcomes of each state and action, as [states, actions, outcomes] arrays padded with probability 0."""

    probability: Array
    successor: Array
    reward: Array
    terminated: Array
    allowed: Array
    """[states, actions]"""
    start: Array
    """[states]: the probability of starting in each."""


def transitions_of(task: Task, engine: str) -> Transitions | None:
    """None if the environment has to be stepped."""
    if engine == "gymnasium" or (engine == "auto" and task.builtin not in _DESCRIBED_BY_P):
        return None
    with closing(task.make_env()) as env:
        if engine == "table":
            return _read_and_checked(env.unwrapped, task)
        core: Any = env.unwrapped
        # A fickle passenger changes destination outside P, and a factory may have replaced a method.
        if getattr(core, "fickle_passenger", False) or {"step", "reset"} & vars(core).keys():
            return None
        table = _read(core, task)
    # Two random lakes may differ only where the check's episodes did not go.
    with closing(task.make_env()) as twin:
        if not all(map(np.array_equal, table, _read(twin.unwrapped, task))):
            raise instances_differ(task.spec.id)
    return table


def _read_and_checked(core: Any, task: Task) -> Transitions:
    needs = "the table engine needs Discrete observations from 0, P[state][action] and initial_state_distrib"
    try:
        table = _read(core, task)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidInput(f"{needs}, and action_mask(state) with masks: {type(error).__name__}: {error}") from None
    states = len(table.probability)
    if (
        table.start.shape != (states,)
        or table.allowed.shape != table.probability.shape[:2]
        or not np.isclose(table.start.sum(), 1)
        or not np.allclose(table.probability.sum(axis=2)[table.allowed], 1)
        or min(table.probability.min(), table.start.min(), table.successor.min()) < 0
        or table.successor.max() >= states
    ):
        raise InvalidInput(f"{needs}, with chances that add up to 1 and next states inside the space")
    reached = np.union1d(
        table.successor[(table.probability > 0) & ~table.terminated & table.allowed[..., None]],
        table.start.nonzero()[0],
    )
    if not table.allowed[reached].any(axis=1).all():
        raise InvalidInput("the environment's mask allows no action in a state where the episode goes on")
    return table


def _read(core: Any, task: Task) -> Transitions:
    space = task.observation_space
    actions = task.action_space
    if not isinstance(space, Discrete) or not isinstance(actions, Discrete) or space.start or actions.start:
        raise ValueError(f"the spaces are ({space}) and ({actions})")
    cells = [core.P[state][action] for state in range(space.n) for action in range(actions.n)]
    outcomes = np.zeros((len(cells), max(map(len, cells)), 4))
    for padded, cell in zip(outcomes, cells, strict=True):
        padded[: len(cell)] = np.reshape(cell, (-1, 4))
    probability, successor, reward, terminated = np.moveaxis(outcomes.reshape(space.n, actions.n, -1, 4), 3, 0).copy()
    allowed = [core.action_mask(state) for state in range(space.n)] if task.masked else np.ones(probability.shape[:2])
    start = np.array(core.initial_state_distrib, np.float64)
    return Transitions(
        probability=probability,
        successor=successor.astype(np.int64),
        reward=reward,
        terminated=terminated != 0,
        allowed=np.array(allowed, bool),
        start=start,
    )
