"""Expected undiscounted returns within the step limit, by dynamic programming on a transition table."""

import numpy as np

from actserve_policy.spaces import Array
from actserve_trainer.tables.transitions import Transitions

_BLOCK = 2**16  # policies are evaluated together in blocks of about this many outcomes, which stay in the cache


def greedy_returns(table: Transitions, q_values: Array, step_limit: int) -> Array:
    """The return of each of [learners, states, actions] tables when played as the server plays it."""
    policies, which = np.unique(np.where(table.allowed, q_values, -np.inf).argmax(axis=2), axis=0, return_inverse=True)
    states, _, outcomes = table.chance.shape
    size = max(1, _BLOCK // (states * outcomes))
    returns = [_returns(table, policies[i : i + size], step_limit) for i in range(0, len(policies), size)]
    found: Array = np.concatenate(returns)[which.ravel()]
    return found


def _returns(table: Transitions, policies: Array, step_limit: int) -> Array:
    count, states = policies.shape
    taken = np.arange(states), policies
    reward = (table.chance * table.reward).sum(axis=2)[taken]
    going_on = np.moveaxis((table.chance * ~table.terminated)[taken], 2, 0).copy()
    successor = np.moveaxis(table.successor[taken] + states * np.arange(count)[:, None, None], 2, 0).copy()
    values = np.zeros((count, states))
    for _ in range(step_limit):
        earlier, values = values, reward + (going_on * values.take(successor)).sum(axis=0)
        if np.array_equal(earlier, values):
            break
    returns: Array = (values * table.start).sum(axis=1)
    return returns


def best_possible_return(table: Transitions, step_limit: int) -> float:
    """No policy does better. One that cannot see the clock, as a Q-table cannot, may be unable to do as well."""
    values = np.zeros(len(table.start))
    for _ in range(step_limit):
        q_values = (table.chance * (table.reward + ~table.terminated * values[table.successor])).sum(axis=2)
        best = np.where(table.allowed, q_values, -np.inf).max(axis=1)
        earlier, values = values, np.where(table.allowed.any(axis=1), best, 0)
        if np.array_equal(earlier, values):
            break
    return float(values @ table.start)
