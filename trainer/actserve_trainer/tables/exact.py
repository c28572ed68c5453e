"""Expected undiscounted returns within the step limit, by dynamic programming on a transition table."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from scipy import sparse

from actserve_policy.cores import usable_cores
from actserve_policy.spaces import Array
from actserve_trainer.tables.transitions import Transitions

_BLOCK = 2**17  # policies are evaluated together in blocks of about this many outcomes, which stay in the cache
_STEPS_BETWEEN_LOOKS = 16


def greedy_returns(table: Transitions, q_values: Array, step_limit: int) -> Array:
    """The return of each of [learners, states, actions] tables when played as the server plays it."""
    states, _, outcomes = table.probability.shape
    size = max(1, _BLOCK // (states * outcomes))
    blocks = [q_values[first : first + size] for first in range(0, len(q_values), size)]
    with ThreadPoolExecutor(math.ceil(usable_cores())) as pool:  # numpy and scipy free the GIL
        return np.concatenate(list(pool.map(partial(_returns, table, step_limit), blocks)))


def _returns(table: Transitions, step_limit: int, q_values: Array) -> Array:
    """V ← r + P V, with one block of the sparse P for each distinct policy."""
    greedy = np.where(table.allowed, q_values, -np.inf).argmax(axis=2)
    _, firsts, which = np.unique(greedy.view(f"V{greedy[0].nbytes}").ravel(), return_index=True, return_inverse=True)
    count = len(firsts)
    states, _, outcomes = table.probability.shape
    taken = np.arange(states), greedy[firsts]
    rewards = (table.probability * table.reward).sum(axis=2)[taken].ravel()
    continuing = (table.probability * ~table.terminated)[taken].ravel()
    successors = (table.successor[taken] + states * np.arange(count)[:, None, None]).ravel()
    row_starts = np.arange(0, len(continuing) + 1, outcomes)
    moves = sparse.csr_array((continuing, successors, row_starts), shape=(len(rewards), len(rewards)))
    moves.eliminate_zeros()
    values = np.zeros(len(rewards))
    for step in range(step_limit):
        earlier = values
        values = moves @ earlier
        values += rewards
        if step % _STEPS_BETWEEN_LOOKS == 0 and np.array_equal(earlier, values):
            break
    returns: Array = (values.reshape(count, states) * table.start).sum(axis=1)[which]
    return returns


def best_possible_return(table: Transitions, step_limit: int) -> float:
    """No policy does better. One that cannot see the clock, as a Q-table cannot, may be unable to do as well."""
    values = np.zeros(len(table.start))
    for _ in range(step_limit):
        q_values = (table.probability * (table.reward + ~table.terminated * values[table.successor])).sum(axis=2)
        best = np.where(table.allowed, q_values, -np.inf).max(axis=1)
        earlier = values
        values = np.where(table.allowed.any(axis=1), best, 0)
        if np.array_equal(earlier, values):
            break
    return float(values @ table.start)
