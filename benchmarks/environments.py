"""The pool on slow simulators, the cost of the check, and policies against themselves.

Run as `python -m benchmarks.environments [waiting | computing | checking | ties]...`. With no part named,
it runs them all.
"""

import itertools
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from actserve_evaluation import comparison
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.tasks import Variant
from actserve_policy import Store
from benchmarks.figures import report
from tests.bundles import table_bundle
from tests.commands import actserve_process
from tests.evaluation.simulators import FILE
from tests.known_tasks import better_rate, failing

SIMULATOR = """
import time
import gymnasium

class Simulator(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(10), gymnasium.spaces.Discrete(2)

    def __init__(self, wait=0, compute=0):
        self.wait, self.compute = wait, compute

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.cell = self.np_random.integers(15, 26), 0
        return self.cell, {}

    def step(self, action):
        if self.wait:
            time.sleep(self.wait)
        until = time.thread_time() + self.compute
        while time.thread_time() < until:
            pass
        reward, self.cell, self.left = action == self.cell % 2, int(self.np_random.integers(10)), self.left - 1
        return self.cell, float(reward), not self.left, False, {}
"""


def _speedups(what, kwargs, instances, jobs):
    """Whole commands, with their start and the check."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "simulator.py").write_text(SIMULATOR)
        env = "simulator.py:Simulator", "--env-kwargs", json.dumps(kwargs)
        Store(Path(folder, "models")).publish("fixed", table_bundle([[0, 1]] * 10))

        def seconds(job, concurrency, delay=0):
            command = ["eval", "fixed", "--models=models", "--env"] if job == "eval" else ["train", job]
            time.sleep(delay)
            began = time.perf_counter()
            actserve_process(*command, *env, *jobs[job], f"--concurrency={concurrency}", cwd=folder)
            return time.perf_counter() - began

        if "wait" in kwargs:  # one waiting instance leaves the cores idle, so these overlap once each has started
            with ThreadPoolExecutor(len(jobs)) as threads:
                alone = list(threads.map(seconds, jobs, itertools.repeat(1), itertools.count(0, 6)))
        else:
            alone = [seconds(job, 1) for job in jobs]
        for job, one in zip(jobs, alone, strict=True):
            many = seconds(job, instances)
            figure = f"{one:.1f} s on one instance, {many:.1f} s on {instances}: {one / many:.2f}x"
            report(f"{what}, {job}", figure)


def waiting():
    jobs = {
        "a2c": ["--steps=12000", "--evaluations=2"],
        "sarsa": ["--episodes=512", "--envs=16", "--evaluations=2", "--eval-episodes=32"],
        "eval": ["--episodes=640"],
    }
    _speedups("waits 10 ms a step", {"wait": 0.01}, 16, jobs)


def computing():
    jobs = {"eval": ["--episodes=1500"], "a2c": ["--steps=50000", "--evaluations=2"]}
    _speedups("computes 1 ms a step", {"compute": 0.001}, 16, jobs)


def checking():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "simulator.py").write_text(SIMULATOR)
        makers = {name: EnvMaker(name) for name in ("CartPole-v1", "Hopper-v5", "highway_env:highway-fast-v0")}
        makers["instances that share state"] = EnvMaker(f"{FILE}:SharedWorld")
        makers["a simulator that waits 10 ms a step"] = EnvMaker(f"{folder}/simulator.py:Simulator", {"wait": 0.01})
        for name, maker in makers.items():
            times = []
            for _ in range(3):
                began = time.perf_counter()
                check(maker)
                times.append(time.perf_counter() - began)
            report(f"the check of {name}", f"{statistics.median(times):.3f} s")


def ties(trials=200):
    """Whole comparisons of 200 episodes, each on other seeds. Then the growing sample, on drawn returns."""
    policy = table_bundle([[0, 1]] * 6).open("walk", 1)
    for name in "normalized_rewards", "SharedWorld", "OnePerProcess", "GlobalNumpy", "OwnGenerator", "Diary":
        verdicts = []
        for trial in range(trials if name in ("OwnGenerator", "Diary") else trials // 20):
            variant = Variant(f"{FILE}:{name}", {"own_seed": trial} if name == "OwnGenerator" else {})
            terms = comparison.Terms(variant, episodes=200, seed=200 * trial, concurrency=4)
            verdicts.append(comparison.compare(policy, policy, terms).verdict)
        better = verdicts.count("better")
        figure = f"{better} of {len(verdicts)}"
        report(f"{name}: a policy is better than itself in", figure)
    for name, draw in {
        "fail 1 episode in 200": failing(0.005, 1, 0),
        "fail 1 in 400": failing(0.0025, 1, 0),
        "fail 1 in 200, and otherwise vary": failing(0.005, 500, 10, noise=5),
        "fail 1 in 200, at great cost": failing(0.005, 10, -1000),
        "win half the time": failing(0.5, 1, 0),
    }.items():
        rate = max(better_rate(draw, 2000, paired) for paired in (True, False))
        report(f"one of two equal policies that {name} is better in", f"{rate:.1%}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (waiting, computing, checking, ties)}
    for part in sys.argv[1:] or parts:
        parts[part]()
