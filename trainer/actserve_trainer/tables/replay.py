"""The table rules on stored transitions, compiled."""

from typing import Any, NamedTuple

import numpy as np

from actserve_policy.spaces import Array
from actserve_trainer.tables.jit import for_the_cpu
from actserve_trainer.tables.loop import draw
from actserve_trainer.tables.rules import Q_LEARNING, SARSA, action_probability, best_value, expected_value, td_target

NO_ACTION = -1


class LoggedTransitions(NamedTuple):
    """Transitions, with a row for each."""

    entry: Array
    """Of the state and the action, in the flat table."""
    reward: Array
    terminated: Array
    next_row: Array
    next_allowed: Array
    """[transitions, actions]"""
    next_action: Array
    """`NO_ACTION` where the episode was cut off."""
    next_probability: Array
    """How likely that action was under the version that drew it."""


def _sweep(
    rule: int, q: Array, logged: Any, groups: Array, step_sizes: Array, discount: float, epsilon: float, counter: Any
) -> None:
    """For each step size, updates every entry once, from one of its transitions: `groups[g]` to `groups[g + 1]`.

    The values are those of the ε-greedy policy, whichever policies made the transitions. Sarsa bootstraps from the
    action that was taken next, so its update is weighted by π(a'|s') / μ(a'|s'), with μ the policy that took it.
    """
    entries, rewards, terminated, next_rows, next_allowed, next_actions, next_probabilities = logged
    n = next_allowed.shape[1]
    allowed = next_allowed.ravel()
    for step_size in step_sizes:
        for group in range(len(groups) - 1):
            counter, u = draw(counter)
            i = groups[group] + int(u * (groups[group + 1] - groups[group]))
            row = next_rows[i]
            action = next_actions[i]
            alpha = step_size
            q_next = 0.0
            if terminated[i]:
                pass
            elif rule == Q_LEARNING:
                q_next = best_value(q, row, allowed, i * n, n)
            elif rule == SARSA and action != NO_ACTION:
                q_next = q[row + action]
                alpha = min(
                    1.0, alpha * action_probability(q, row, allowed, i * n, n, epsilon, action) / next_probabilities[i]
                )
            else:
                q_next = expected_value(q, row, allowed, i * n, n, epsilon)
            q[entries[i]] += alpha * (td_target(rewards[i], q_next, terminated[i], discount) - q[entries[i]])


# Compile on import, so that callers do not wait for it before the first version.
_INTEGERS = np.empty(0, np.int64)
_FLOATS = np.empty(0)
_EMPTY = LoggedTransitions(
    entry=_INTEGERS,
    reward=_FLOATS,
    terminated=np.empty(0, bool),
    next_row=_INTEGERS,
    next_allowed=np.empty((0, 0), bool),
    next_action=_INTEGERS,
    next_probability=_FLOATS,
)
sweep = for_the_cpu(_sweep, 0, _FLOATS, tuple(_EMPTY), _INTEGERS, _FLOATS, 0.0, 0.0, np.uint64(0))
