"""Stochastic tasks whose exact return is known from their transition tables, and trials of the statistics on them."""

import functools

import numpy as np

from actserve_evaluation.comparison import Terms, play_rounds
from actserve_evaluation.environments.making import EnvMaker, step_limit
from actserve_evaluation.margins import default_margin
from actserve_evaluation.statistics import mean_interval

TASKS = {
    "FrozenLake-v1": EnvMaker("FrozenLake-v1"),
    "FrozenLake8x8-v1": EnvMaker("FrozenLake8x8-v1"),
    "Taxi-v4": EnvMaker("Taxi-v4"),
    "CliffWalkingSlippery-v1": EnvMaker("CliffWalkingSlippery-v1", max_episode_steps=200),
}
GATE_TASKS = [*TASKS, "Blackjack-v1"]


class Solved:
    """A task with its best Q-table, and that table's exact mean return within the step limit."""

    def __init__(self, maker):
        env = maker()
        table = env.unwrapped.P
        self.starts = env.unwrapped.initial_state_distrib
        self.limit = step_limit(env)
        outcomes = np.zeros((env.observation_space.n, env.action_space.n, 3, 4))
        for state, action in np.ndindex(outcomes.shape[:2]):
            outcomes[state, action, : len(table[state][action])] = table[state][action]
        chance, after, reward, ends = np.moveaxis(outcomes, -1, 0)
        after = after.astype(int)
        states = np.arange(len(outcomes))

        def backup(values):
            return (chance * (reward + (1 - ends) * values[after])).sum(axis=-1)

        self.q_values = np.zeros(chance.shape[:2])
        values = np.zeros(len(states))
        for _ in range(1000):
            self.q_values = backup(0.999 * self.q_values.max(axis=1))
        greedy = self.q_values.argmax(axis=1)
        for _ in range(self.limit):
            values = backup(values)[states, greedy]
        self.exact = self.starts @ values
        self._chain = [part[states, greedy] for part in (chance.cumsum(axis=-1), after, reward, ends)]

    def simulate(self, episodes):
        """Returns drawn from the table, which is far quicker than stepping the environment."""
        rng = np.random.default_rng(0)
        below, after, reward, ends = self._chain
        totals = np.zeros(episodes)
        running = np.arange(episodes)
        states = rng.choice(len(self.starts), episodes, p=self.starts)
        for _ in range(self.limit):
            drawn = states, (rng.random((len(states), 1)) > below[states, :2]).sum(axis=1)
            totals[running] += reward[drawn]
            going_on = ends[drawn] == 0
            states = after[drawn][going_on]
            running = running[going_on]
        return totals


@functools.cache
def solved(task):
    return Solved(TASKS[task])


def returns_of(task, episodes):
    """Those of a good policy. Blackjack has no table, so it is played, by a rule of thumb."""
    if task in TASKS:
        return solved(task).simulate(episodes)
    env = EnvMaker(task)().unwrapped
    returns = np.zeros(episodes)
    env.reset(seed=0)
    for episode in range(episodes):
        total, dealer, _ = env.reset()[0]
        over = False
        while not over:
            (total, dealer, _), returns[episode], over, *_ = env.step(int(total < (13 if 2 <= dealer <= 6 else 17)))
    return returns


def coverage(returns, exact, episodes=100):
    """The share of trials, of so many episodes each, whose interval holds the exact return."""
    return np.mean([low <= exact <= high for low, high in map(mean_interval, returns.reshape(-1, episodes))])


def better_rate(draw, trials=1000, paired=True, **terms):
    """How often a policy is "better" than its equal, if `draw(rng, shape)` gives the returns of both."""
    rng = np.random.default_rng(0)
    verdicts = [
        play_rounds(("a", "b"), lambda seeds: draw(rng, (2, len(seeds))), Terms(**terms), paired).verdict
        for _ in range(trials)
    ]
    return verdicts.count("better") / trials


def failing(share, usual, failure, noise=0):
    return lambda rng, shape: np.where(rng.random(shape) < share, failure, rng.normal(usual, noise, shape))


def pass_rate(returns, margins_worse, failure=None, trials=1000):
    """How often the default gate passes a candidate that is so many margins worse than a baseline with these returns.

    The sides draw independently, so pairing is of no help. The candidate loses a little in every episode, or else
    has the return `failure` in a few.
    """
    rng = np.random.default_rng(0)
    loss = margins_worse * default_margin(returns)

    def play(seeds):
        drawn = rng.choice(returns, (2, len(seeds)))
        if failure is None:
            drawn[0] -= loss
        else:
            drawn[0, rng.random(len(seeds)) < loss / (returns.mean() - failure)] = failure
        return drawn

    return np.mean([play_rounds(("new", "old"), play, Terms()).passed for _ in range(trials)])
