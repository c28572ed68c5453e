"""Sarsa (Rummery and Niranjan, 1994), Expected Sarsa (van Seijen et al., 2009) and Q-learning (Watkins, 1989).

The same functions run as Python beside gymnasium, and compiled on the CPU and the GPU.

Tables are flat, because slicing costs time in a compiled loop: a state's values are `q[row : row + n]`, and its mask is
`allowed[first : first + n]`. `u` is a uniform number in [0, 1).
"""

import math
from typing import Any, NamedTuple

from actserve_trainer.tables.jit import jitable

SARSA, EXPECTED_SARSA, Q_LEARNING = range(3)
RULES = {"sarsa": SARSA, "expected-sarsa": EXPECTED_SARSA, "q-learning": Q_LEARNING}
_MOST_UPDATES = 2**16 - 1  # counts are 16 bits wide


class LoopSettings(NamedTuple):
    """The settings as the loops take them."""

    rule: int
    actions: int
    step_limit: int
    discount: float
    learning_rate_factor: float
    """Per episode."""
    average_first: bool
    epsilon_end: float
    epsilon_step_factor: float
    """Shrinks epsilon's excess over its end, per step."""
    epsilon_episode_factor: float


@jitable
def td_target(reward: float, q_next: float, terminated: bool, discount: float) -> float:
    """r + γ Q(s', ·). A time limit is not termination, so it still bootstraps."""
    return reward if terminated else reward + discount * q_next


@jitable
def best_value(q: Any, row: int, allowed: Any, first: int, n: int) -> float:
    """max Q(s, a) over the allowed actions: what Q-learning bootstraps from."""
    best = -math.inf
    for a in range(n):
        if allowed[first + a] and q[row + a] > best:
            best = q[row + a]
    return best


@jitable
def expected_value(q: Any, row: int, allowed: Any, first: int, n: int, epsilon: float) -> float:
    """(1 - ε) max Q(s, a) + ε mean Q(s, a) over the allowed actions: what Expected Sarsa bootstraps from."""
    total = 0.0
    count = 0
    for a in range(n):
        if allowed[first + a]:
            total += q[row + a]
            count += 1
    return (1 - epsilon) * best_value(q, row, allowed, first, n) + epsilon * total / count


@jitable
def action_probability(q: Any, row: int, allowed: Any, first: int, n: int, epsilon: float, action: int) -> float:
    """How likely `epsilon_greedy` is to draw the action."""
    best = best_value(q, row, allowed, first, n)
    ties = 0
    count = 0
    for a in range(n):
        if allowed[first + a]:
            count += 1
            ties += q[row + a] == best
    if not allowed[first + action]:
        return 0.0
    return epsilon / count + ((1 - epsilon) / ties if q[row + action] == best else 0.0)


@jitable
def epsilon_greedy(q: Any, row: int, allowed: Any, first: int, n: int, epsilon: float, u: float) -> int:
    """With probability ε any allowed action, or else a best one. Ties are random, or sparse rewards are never found."""
    best = -math.inf
    choice = 0
    ties = 0
    count = 0
    for a in range(n):
        if allowed[first + a]:
            count += 1
            if q[row + a] > best:
                best = q[row + a]
                choice = a
                ties = 1
            elif q[row + a] == best:
                ties += 1
    explore = u < epsilon
    if not explore and ties == 1:
        return choice
    # Within either part of [0, 1), u is still uniform.
    skip = int(u / epsilon * count) if explore else int((u - epsilon) / (1 - epsilon) * ties)
    for a in range(n):
        if allowed[first + a] and (explore or q[row + a] == best):
            choice = a
            if skip == 0:
                break
            skip -= 1
    return choice


@jitable
def step_size(updates: Any, entry: int, learning_rate: float, average_first: bool) -> float:
    """Counts an entry's n-th update, and gives α, or max(α, 1/n): until then the entry is the mean of its targets."""
    n = updates[entry]
    if n == _MOST_UPDATES:
        return learning_rate
    updates[entry] = n + 1
    return 1 / (n + 1) if average_first and (n + 1) * learning_rate < 1 else learning_rate


@jitable
def learn(
    loop: LoopSettings,
    q: Any,
    entry: int,
    reward: float,
    terminated: bool,
    row: int,
    allowed: Any,
    first: int,
    learning_rate: float,
    epsilon: float,
    u: float,
) -> int:
    """Q(s, a) += α (target - Q(s, a)) for `q[entry]`, and returns the action for s', whose values are at `row`."""
    n = loop.actions
    action = 0
    q_next = 0.0
    if not terminated:
        if loop.rule == SARSA:  # it takes the very action that it bootstraps from
            action = epsilon_greedy(q, row, allowed, first, n, epsilon, u)
            q_next = q[row + action]
        elif loop.rule == EXPECTED_SARSA:
            q_next = expected_value(q, row, allowed, first, n, epsilon)
        else:
            q_next = best_value(q, row, allowed, first, n)
    q[entry] += learning_rate * (td_target(reward, q_next, terminated, loop.discount) - q[entry])
    if not terminated and loop.rule != SARSA:
        action = epsilon_greedy(q, row, allowed, first, n, epsilon, u)
    return action


@jitable
def next_episode(loop: LoopSettings, learning_rate: float, excess: float) -> tuple[float, float]:
    """The step size, and epsilon's excess over its end, an episode later."""
    excess *= loop.epsilon_episode_factor
    return learning_rate * loop.learning_rate_factor, excess if excess > 1e-30 else 0.0  # subnormal numbers are slow
