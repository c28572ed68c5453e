"""Scores, speed and memory of the table learners.

python -m benchmarks.tables [scores] [speed] [memory]    the default is all three
python -m benchmarks.tables gpu
"""

import contextlib
import math
import random
import statistics
import sys
import tempfile
import time

import gymnasium

from actserve_evaluation.environments.making import EnvMaker
from actserve_trainer import train
from actserve_trainer.envs.task import Task
from actserve_trainer.settings.resolving import resolve_settings
from actserve_trainer.tables.learner import TableLearner
from benchmarks.figures import report
from benchmarks.memory import report_longer_training

TASKS = "Taxi-v4", "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalkingSlippery-v1", "Blackjack-v1"
CLIFF = "CliffWalking-v1"


def scores():
    """Sarsa with default settings: exact returns where there is a table, and otherwise 200,000 new episodes."""
    for env in TASKS:
        extra = {"score_episodes": 200_000} if env == "Blackjack-v1" else {}
        with tempfile.TemporaryDirectory() as models:
            runs = [train("sarsa", env, models=models, seed=seed, **extra) for seed in range(5)]
        returns = [run.score.mean_return if extra else run.findings.exact_return for run in runs]
        each = ", ".join(f"{mean:.4g} ({run.steps / 1e6:.2f}M steps)" for mean, run in zip(returns, runs, strict=True))
        median = statistics.median(returns)
        report(env, f"median {median:.4g} of {each}")


def python_loop_speed(episodes=10_000):
    """The peer: Sarsa with the same settings, on lists, over gymnasium with no wrapper."""
    env = gymnasium.make(CLIFF).unwrapped
    settings = resolve_settings("sarsa", CLIFF)
    alpha = settings.learning_rate
    gamma = settings.discount
    end = settings.epsilon_end
    q = [[0.0] * 4 for _ in range(48)]
    step = env.step
    uniform = random.Random(0).random
    steps = 0
    began = time.perf_counter()
    for episode in range(episodes):
        epsilon = end + (settings.epsilon_start - end) * math.exp(-episode / (settings.epsilon_decay * episodes))
        row = q[env.reset()[0]]
        action = int(uniform() * 4) if uniform() < epsilon else row.index(max(row))
        for _ in range(200):
            state, reward, terminated, _, _ = step(action)
            steps += 1
            if terminated:
                row[action] += alpha * (reward - row[action])
                break
            following = q[state]
            choice = int(uniform() * 4) if uniform() < epsilon else following.index(max(following))
            row[action] += alpha * (reward + gamma * following[choice] - row[action])
            row = following
            action = choice
    return steps / (time.perf_counter() - began)


def learner_speed(learners, episodes, device="cpu"):
    """Steps a second from the first episode to the last, without compiling, evaluations or the final score."""
    task = Task.inspect(EnvMaker(CLIFF, {}, 200))
    for length in (1, episodes):  # the first compiles
        settings = resolve_settings("sarsa", CLIFF, {"learners": learners, "episodes": length, "device": device})
        with contextlib.closing(TableLearner("sarsa", task, settings)) as learner:
            began = time.perf_counter()
            while learner.progress < 1:
                learner.advance(1)
            seconds = time.perf_counter() - began
    return learner.steps / seconds


def speed():
    rounds = [(python_loop_speed(), learner_speed(1, 4_000_000), learner_speed(64, 125_000)) for _ in range(5)]
    peer, one, many = map(statistics.median, zip(*rounds, strict=True))
    report("one learner", f"{one / 1e6:.1f}M steps/s, {one / peer:.0f}x {peer:,.0f}")
    report("64 learners", f"{many / 1e6:.1f}M steps/s, {many / one:.2f}x one")


def memory():
    report_longer_training("peak memory", "sarsa", "Taxi-v4", "--episodes", length=500_000)


def gpu():
    rate = learner_speed(2**17, 5_000, "cuda")
    report("131,072 learners on a GPU", f"{rate / 1e9:.2f}G steps/s")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("scores", "speed", "memory"):
        {"scores": scores, "speed": speed, "memory": memory, "gpu": gpu}[part]()
