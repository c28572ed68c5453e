"""One learner's episodes on a transition table. A CPU thread and a CUDA thread both run this very function."""

from typing import Any, NamedTuple

import numpy as np

from actserve_policy.spaces import Array
from actserve_trainer.tables.jit import jitable
from actserve_trainer.tables.rules import LoopSettings, epsilon_greedy, learn, next_episode, step_size
from actserve_trainer.tables.transitions import Transitions

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SECOND = np.uint64(0x94D049BB133111EB)
_11, _27, _30, _31 = map(np.uint64, (11, 27, 30, 31))


class FlatTransitions(NamedTuple):
    """`Transitions`, flattened. An outcome is the first whose `threshold` is above a uniform number."""

    threshold: Array
    successor: Array
    reward: Array
    terminated: Array
    allowed: Array
    start_threshold: Array
    start_state: Array

    @classmethod
    def of(cls, table: Transitions) -> "FlatTransitions":
        (starts,) = table.start.nonzero()
        return cls(
            threshold=_thresholds(table.probability).ravel(),
            successor=table.successor.ravel(),
            reward=table.reward.ravel(),
            terminated=table.terminated.ravel(),
            allowed=table.allowed.ravel(),
            start_threshold=_thresholds(table.start[starts]),
            start_state=starts,
        )


def _thresholds(probabilities: Array) -> Array:
    """Cumulative probabilities that end in exactly 1, so a search can never run past them."""
    sums = probabilities.cumsum(axis=-1)
    shares: Array = np.divide(sums, sums[..., -1:], out=np.ones_like(sums), where=sums[..., -1:] > 0)
    return shares


@jitable
def draw(counter: Any) -> tuple[Any, float]:
    """SplitMix64 (Steele, Lea and Flood, 2014): the next counter, and a uniform number in [0, 1)."""
    counter += _GAMMA
    x = (counter ^ (counter >> _30)) * _FIRST
    x = (x ^ (x >> _27)) * _SECOND
    return counter, np.int64((x ^ (x >> _31)) >> _11) * 2.0**-53


@jitable
def start_of(thresholds: Array, u: float) -> int:
    """The first index whose threshold is above u."""
    low = 0
    high = len(thresholds) - 1
    while low < high:
        middle = (low + high) // 2
        if thresholds[middle] > u:
            high = middle
        else:
            low = middle + 1
    return low


@jitable
def run_learner(i: int, loop: LoopSettings, transitions: Any, population: Any, returns: Array, lengths: Array) -> None:
    """Learner i plays `returns.shape[1]` episodes, and records them if `returns` has a row for it."""
    threshold, successor, rewards, ends, allowed, start_threshold, start_state = transitions
    tables, counts, counters, steps, learning_rates, excesses = population
    q = tables[i]
    updates = counts[i]
    n = loop.actions
    outcomes = len(threshold) // len(allowed)
    counter = counters[i]
    learning_rate = learning_rates[i]
    excess = excesses[i]
    steps_taken = 0
    for episode in range(returns.shape[1]):
        counter, u = draw(counter)
        state = start_state[start_of(start_threshold, u)]
        counter, u = draw(counter)
        action = epsilon_greedy(q, state * n, allowed, state * n, n, loop.epsilon_end + excess, u)
        total = 0.0
        length = 0
        terminated = False
        while not terminated and length < loop.step_limit:
            entry = state * n + action
            outcome = entry * outcomes
            if outcomes > 1:
                counter, u = draw(counter)
                while threshold[outcome] <= u:
                    outcome += 1
            state = successor[outcome]
            reward = rewards[outcome]
            terminated = ends[outcome]
            excess *= loop.epsilon_step_factor
            counter, u = draw(counter)
            row = state * n
            epsilon = loop.epsilon_end + excess
            alpha = step_size(updates, entry, learning_rate, loop.average_first)
            action = learn(loop, q, entry, reward, terminated, row, allowed, row, alpha, epsilon, u)
            total += reward
            length += 1
        learning_rate, excess = next_episode(loop, learning_rate, excess)
        steps_taken += length
        if i < returns.shape[0]:
            returns[i, episode] = total
            lengths[i, episode] = length
    counters[i] = counter
    learning_rates[i] = learning_rate
    excesses[i] = excess
    steps[i] += steps_taken


def episodes_at_once(loop: LoopSettings, learners_in_turn: int, recorded: int, steps_per_second: int) -> int:
    """How many episodes fit in a second even if each runs to the step limit, and keep the record small."""
    return max(1, min(steps_per_second // (learners_in_turn * loop.step_limit), 2**16 // recorded))
