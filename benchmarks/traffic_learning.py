"""Learning through a real server, beside `train` on the environment itself, and what following costs as a log grows.

python -m benchmarks.traffic_learning [cliff] [cartpole] [growth] [window] [--flush SECONDS]    by default all of them
"""

import argparse
import contextlib
import multiprocessing
import resource
import statistics
import subprocess
import tempfile
import time
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from actserve_evaluation.environments.space_spelling import read_space
from actserve_policy.reward_rules import RewardRules
from actserve_policy.store import Store
from actserve_trainer.run.simulator_run import fit
from actserve_trainer.settings.resolving import resolve_settings
from benchmarks.figures import report
from tests.commands import ACTSERVE, environment
from tests.logs import START, LogWriter, at
from tests.servers import Server, cpu_seconds, resident_mb, running, wait_until
from tests.trainer.traffic.callers import make, play_for_ever
from tests.trainer.traffic.played import greedy_return

SEEDS = range(5)
CALLERS = 2


class Case(NamedTuple):
    algorithm: str
    env: str
    spaces: tuple[str, str]
    goal: float
    steps: int
    evaluations: int
    """For `train`: one after every episode or update, so that it stops as early as it can."""


CASES = {
    "cliff": Case("sarsa", "CliffWalking-v1", ("Discrete(48)", "Discrete(4)"), -17, 30_000, 8000),
    "cartpole": Case("ppo", "CartPole-v1", ("Box(-inf, inf, (4,))", "Discrete(2)"), 475, 60_000, 488),
}


def follow(case, folder, *options):
    spaces = "--observation-space", case.spaces[0], "--action-space", case.spaces[1]
    where = "--models", folder, "--decisions", f"{folder}/.log", "--name", "learnt"
    command = [*ACTSERVE, *map(str, ["train", case.algorithm, "--follow", *where, *spaces, *options])]
    return running(command, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def through_a_server(case, seed, flush):
    """The seconds and the steps until a live version reaches the goal, and the return of the one that is left live."""
    versions = {}
    env = make(case.env)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(folder, "--decisions", f"{folder}/.log", "--decisions-flush", flush))
        store = Store(folder)
        began = time.monotonic()
        trainer = stack.enter_context(follow(case, folder, "--seed", seed, "--steps", case.steps))
        wait_until(lambda: store.current("learnt"), 600)
        played = [context.Value("q", 0) for _ in range(CALLERS)]
        for number, counter in enumerate(played, seed * CALLERS):
            caller = context.Process(target=play_for_ever, args=(server.address, "learnt", case.env, number, counter))
            caller.start()
            stack.callback(caller.kill)
        while trainer.poll() is None:
            if (live := store.current("learnt").live) not in versions:
                versions[live] = store.bundle("learnt", live), time.monotonic() - began, sum(c.value for c in played)
            time.sleep(0.05)
        assert trainer.returncode == 0
        whole = time.monotonic() - began
        left_live = store.load("learnt")
    episodes = 1 if case.algorithm == "sarsa" else 32
    good = (v for v in versions.values() if greedy_return(v[0].open("learnt", 1), env, episodes) >= case.goal)
    _, seconds, steps = next(good, (None, np.inf, np.inf))
    last = greedy_return(left_live, env, episodes)
    print(f"  seed {seed}: {seconds:.1f} s and {steps:,} steps; left live at {whole:.0f} s: {last:.4g}", flush=True)
    return seconds, steps, last


def learning(name, flush):
    case = CASES[name]
    seconds, steps, last = map(statistics.median, zip(*(through_a_server(case, s, flush) for s in SEEDS), strict=True))
    early = {"target_return": case.goal, "evaluations": case.evaluations}
    runs = (resolve_settings(case.algorithm, case.env, early | {"seed": seed}) for seed in SEEDS)
    direct = statistics.median(fit(case.algorithm, case.env, settings).steps for settings in runs)
    report(f"{name}: seconds to a return of {case.goal}", f"{seconds:.1f}")
    report(f"{name}: steps", f"{steps:,} against train's {direct:,}, {steps / direct:.1f}x")
    report(f"{name}: the version left live after {case.steps:,} steps", f"{last:.4g}")


def write_episodes(log, spaces, version, first, count=200, length=25):
    """Made-up ones, which come far sooner than callers could play them."""
    rng = np.random.default_rng(first)
    rows = count * length
    named = {"episode_id": np.arange(first, first + count).repeat(length).astype(str).tolist()}
    named |= {"step": np.tile(np.arange(length), count), "time": datetime.now(UTC)}
    observation = rng.normal(size=(rows, 4)) if spaces[0].shape else rng.integers(spaces[0].n, size=rows)
    drawn = {"action": rng.integers(spaces[1].n, size=rows), "log_prob": -np.log(spaces[1].n)}
    log.now = time.time() - START.timestamp()
    log.write("decisions", rows, version=version, observation=observation, **named, **drawn)
    log.write("rewards", rows, reward=rng.normal(size=rows), terminated=named["step"] == length - 1, **named)
    return count


def growth(name, rounds=200):
    """The trainer's memory and CPU time in the second quarter of a long run, and in the last."""
    case = CASES[name]
    marks = []
    episodes = 0
    spaces = tuple(map(read_space, case.spaces))
    with tempfile.TemporaryDirectory() as folder, follow(case, folder) as trainer:
        store = Store(folder)
        log = LogWriter(f"{folder}/.log", "learnt", spaces)
        for number in range(1, rounds + 1):
            live = wait_until(lambda: store.current("learnt"), 600).live
            episodes += write_episodes(log, spaces, live, episodes)
            wait_until(lambda: store.current("learnt").live > live, 600)  # noqa: B023
            if number % (rounds // 4) == 0:
                marks.append((resident_mb(trainer.pid), cpu_seconds(trainer.pid)))
    memory, cpu = np.array(marks).T
    early, _, late = np.diff(cpu) / (rounds // 4) * 1000
    report(f"{name}: memory", f"{memory[1]:.0f} MB, then {memory[-1]:.0f}")
    report(f"{name}: CPU ms for a version", f"{early:.0f}, then {late:.0f}")


def window(hours=30, decisions_an_hour=100_000, strays=2_000_000):
    """A follower catches up with visits under a window of a day, 5% of them clicked, and with many stray rewards."""
    case = CASES["cliff"]
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        store = Store(folder)
        store.set_reward_rules("learnt", RewardRules(one_step=True, missing=0, window=86_400))
        log = LogWriter(f"{folder}/.log", "learnt")
        with follow(case, folder):  # so that its place is before the log
            wait_until(lambda: store.current("learnt"), 600)
        for hour in range(hours):
            log.now = 3600 * hour
            ids = np.char.add(f"{hour}-", np.arange(decisions_an_hour).astype(str))
            drawn = {"observation": rng.integers(48, size=len(ids)), "action": rng.integers(4, size=len(ids))}
            log.write("decisions", len(ids), time=at(log.now), episode_id=ids, version=1, log_prob=-np.log(4), **drawn)
            named = [*ids[::20], *(f"stray-{hour}-{number}" for number in range(strays // hours))]
            log.write("rewards", len(named), time=at(log.now), episode_id=named, reward=1.0)
        log.now += 2 * 86_400
        log.reward("closes the last window", 0, 0)
        log.flush()
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        with follow(case, folder, "--steps", hours * decisions_an_hour) as trainer:
            assert trainer.wait(1800) == 0
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        state = store.manifest("learnt", store.current("learnt").live).settings["follower"]
    report("window: episodes learnt from", f"{state['episodes']:,} of {hours * decisions_an_hour:,}")
    report("window: peak memory", f"{after.ru_maxrss / 1024:.0f} MB, against {before.ru_maxrss / 1024:.0f} with no log")
    report("window: CPU seconds", f"{after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.1f}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*CASES, "growth", "window"])
    parser.add_argument("--flush", type=float, default=0.1)
    arguments = parser.parse_args()
    if "window" in arguments.parts:  # first, as the peak is that of all children so far
        window()
    for name in CASES:
        if name in arguments.parts:
            learning(name, arguments.flush)
        if "growth" in arguments.parts:
            growth(name)


if __name__ == "__main__":
    main()
