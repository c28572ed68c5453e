"""Batch evaluation: its speed beside one call per step, its growth, and how often its intervals and its gate are right.

Run as `python -m benchmarks.evaluation [speed | growth | gate | TASK]...`. With no part named, it runs them all.
"""

import statistics
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import gymnasium
import numpy as np

from actserve_client import Client
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import Store
from benchmarks.figures import report
from benchmarks.memory import peak_mib
from tests.bundles import cartpole_bundle, table_bundle
from tests.known_tasks import GATE_TASKS, TASKS, coverage, pass_rate, returns_of, solved
from tests.servers import Server

WOBBLY = (0, 0, 1, 0.01)
"""A controller that falls sooner or later, so that equal returns are not just the step limit."""


@contextmanager
def served():
    with tempfile.TemporaryDirectory() as folder:
        Store(folder).publish("pole", cartpole_bundle(WOBBLY))
        with Server(folder) as server, Client(server.address) as client:
            yield server, client.policy("pole@1")


def batched(policy, episodes):
    start = time.perf_counter()
    returns = evaluate(policy, EnvMaker("CartPole-v1"), range(episodes)).returns.tolist()
    return time.perf_counter() - start, returns


def one_call_per_step(policy, episodes):
    start = time.perf_counter()
    returns = []
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    for seed in range(episodes):
        observation = env.reset(seed=seed)[0]
        total = 0.0
        over = False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(policy.predict(observation).action)
            total = total + reward
            over = terminated or truncated
        returns.append(total)
    return time.perf_counter() - start, returns


def speed():
    with served() as (_, policy):
        runs = [batched(policy, 1000) for _ in range(3)]
        slow, expected = one_call_per_step(policy, 1000)
    fast = statistics.median(seconds for seconds, _ in runs)
    assert all(returns == expected for _, returns in runs)
    assert len(set(expected)) > 1
    figure = f"{fast:.2f} s against {slow:.1f} s, {slow / fast:.0f}x"
    report(f"1,000 CartPole episodes ({sum(expected):,.0f} steps)", figure)


def growth():
    with served() as (server, policy):
        runs = [[batched(policy, episodes)[0] for episodes in (1000, 10_000)] for _ in range(3)]
        peaks = [peak_mib("eval", "--server", server.address, "--json", "--episodes", n) for n in (1000, 10_000)]
    for what, (few, many), unit in ("time", np.median(runs, axis=0), "s"), ("memory", peaks, "MiB"):
        figure = f"{few:.3g} to {many:.3g} {unit}, {many / few:.2f}x"
        report(f"{what} from 1,000 to 10,000 episodes", figure)


def intervals(task):
    """1,000 trials of 100 episodes, played in gymnasium's own environment."""
    known = solved(task)
    returns = evaluate(table_bundle(known.q_values).open("best", 1), TASKS[task], range(100_000)).returns
    share = coverage(returns, known.exact)
    report(f"{task}: intervals that cover {known.exact:.4g}", f"{share:.1%}")


def gate():
    """1,000 trials each, on returns drawn from 100,000 of a good policy."""
    for task in GATE_TASKS:
        returns = returns_of(task, 100_000)
        equal = pass_rate(returns, 0)
        worse = max(pass_rate(returns, 2), pass_rate(returns, 2, returns.min()))
        report(f"{task}: the gate passes an equal policy", f"{equal:.1%}")
        report(f"{task}: and one two margins worse", f"{worse:.1%}")


if __name__ == "__main__":
    parts = {"speed": speed, "growth": growth, "gate": gate} | {task: partial(intervals, task) for task in TASKS}
    for part in sys.argv[1:] or parts:
        parts[part]()
