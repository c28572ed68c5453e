"""Learning from few steps, from logs, from teachers and from imports, with default settings, and the CPU time of each.

python -m benchmarks.off_policy [CASE...] [--seeds 0 1 2] [--peer]

The cases are pendulum, fetch, clone-log, clone-rule, import-ppo, import-sac, lunar, offline and mujoco. `--peer` adds
the SAC of Stable-Baselines3, for the first seed. fetch needs gymnasium-robotics with mujoco==3.3.7, and so an
environment of its own.
"""

import argparse
import contextlib
import csv
import importlib.util
import io
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

from actserve_cli.main import main as actserve
from actserve_policy import load
from actserve_trainer import train, train_on_traffic
from benchmarks.figures import report
from tests.commands import ROOT

XQC = {"Hopper-v4": 2735, "Walker2d-v4": 2374, "HalfCheetah-v4": 6754}
"""Mean returns after 50,000 steps, from the result files in its authors' repository."""
HEATER = ROOT / "examples" / "heater.py"


def play(env_id, act, episodes, first_seed=0):
    """Each episode as a list of (observation, action, reward, terminated, truncated, info)."""
    env = gymnasium.make(env_id)
    for seed in range(first_seed, first_seed + episodes):
        observation, _ = env.reset(seed=seed)
        steps = []
        while not steps or not (steps[-1][3] or steps[-1][4]):
            action = act(observation)
            following, *outcome = env.step(action)
            steps.append((observation, action, *outcome))
            observation = following
        yield steps


def mean_return(env_id, act, episodes=100):
    return statistics.mean(sum(float(step[2]) for step in steps) for steps in play(env_id, act, episodes))


def success_rate(env_id, act):
    return statistics.mean(float(steps[-1][5]["is_success"]) for steps in play(env_id, act, 100))


def greedy(name, version):
    policy = load(f"models/{name}@{version}")
    return lambda observation: policy.predict(observation).action


def run(*arguments):
    with contextlib.redirect_stdout(io.StringIO()):
        assert actserve(list(map(str, arguments))) == 0


def write_log(name, env_id, act, least_steps):
    """As a user would: a CSV file, and `actserve log import`."""
    env = gymnasium.make(env_id)
    observations = [f"o{number}" for number in range(env.observation_space.shape[0])]
    actions = [f"a{number}" for number in range(int(np.prod(env.action_space.shape)))]
    with Path("history.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["episode", *observations, *actions, "reward", "terminated", "truncated"])
        for episode, steps in enumerate(play(env_id, act, 10**6, first_seed=10**6)):
            rows.writerows([episode, *seen, *np.ravel(action), *outcome[:3]] for seen, action, *outcome in steps)
            least_steps -= len(steps)
            if least_steps <= 0:
                break
    space = env.action_space
    spelt = f"Discrete({space.n})" if not space.shape else f"Box(-1, 1, {space.shape})"
    run(
        *("log", "import", "history.csv", "--decisions", "log", "--name", name, "--episode", "episode"),
        *("--reward", "reward", "--observation", *observations, "--action", *actions, "--action-space", spelt),
        *("--observation-space", f"Box(-inf, inf, {env.observation_space.shape}, {env.observation_space.dtype})"),
    )


def measure(what, seeds, trial):
    """`trial(seed)` runs in an empty folder, and gives figures by name. Gives their medians."""
    results = []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            results.append(trial(seed))
    for name in results[0]:
        figures = [result[name] for result in results]
        report(
            f"{what}, {name}", f"median {statistics.median(figures):.4g} of {', '.join(f'{x:.4g}' for x in figures)}"
        )
    return {name: statistics.median(result[name] for result in results) for name in results[0]}


def timed(function, *arguments, **options):
    began = time.process_time()
    return function(*arguments, **options), time.process_time() - began


def ours(env_id, steps, score=None, **settings):
    def trial(seed):
        trained, seconds = timed(train, "sac", env_id, steps=steps, seed=seed, device="cpu", **settings)
        return {"score": (score or mean_return)(env_id, greedy(trained.name, 1)), "CPU seconds": seconds}

    return trial


def theirs(env_id, steps, score=None, her=False):
    """With RL Baselines3 Zoo's settings for the task, but a warm-up as short as ours."""
    import torch
    from stable_baselines3 import SAC, HerReplayBuffer

    def trial(seed):
        torch.set_num_threads(1)
        options = {"learning_starts": min(2000, steps // 8), "seed": seed, "device": "cpu"}
        if env_id == "Pendulum-v1":
            options |= {"learning_rate": 0.001, "learning_starts": 100}
        if her:
            options |= {"replay_buffer_class": HerReplayBuffer, "learning_rate": 0.001, "gamma": 0.95}
            options |= {"policy_kwargs": {"net_arch": [64, 64]}, "learning_starts": 1000}
        model = SAC("MultiInputPolicy" if her else "MlpPolicy", gymnasium.make(env_id), **options)
        _, seconds = timed(model.learn, steps)
        found = (score or mean_return)(env_id, lambda seen: model.predict(seen, deterministic=True)[0])
        return {"score": found, "CPU seconds": seconds}

    return trial


def side_by_side(env_id, steps, options, **settings):
    found = measure(f"sac {env_id}, {steps:,} steps", options.seeds, ours(env_id, steps, **settings))
    if options.peer:
        measure(f"Stable-Baselines3 {env_id}, {steps:,} steps", options.seeds[:1], theirs(env_id, steps, **settings))
    return found["score"]


def pendulum(options):
    side_by_side("Pendulum-v1", 8000, options)


def fetch(options):
    if importlib.util.find_spec("gymnasium_robotics") is None:
        return report("FetchReach", "not run, as gymnasium-robotics is not installed")
    side_by_side("gymnasium_robotics:FetchReach-v4", 12_000, options, score=success_rate, her=True)


def mujoco(options):
    shares = [side_by_side(env_id, 50_000, options) / published for env_id, published in XQC.items()]
    report("the mean of the scores over XQC's", statistics.mean(shares))


def lunar(options):
    """Each is evaluated every 5,000 steps, within a run of its usual length, until 20 episodes average 200."""

    def until_200(algorithm, steps):
        def trial(seed):
            given = {"target_return": 200, "evaluations": steps // 5000, "eval_episodes": 20, "device": "cpu"}
            trained, seconds = timed(train, algorithm, "LunarLander-v3", steps=steps, seed=seed, **given)
            reached = trained.steps if trained.ending == "target" else np.inf
            return {"steps": reached, "score": trained.score.mean_return, "CPU seconds": seconds}

        return measure(f"{algorithm} LunarLander-v3 to 200", options.seeds, trial)["steps"]

    report("steps of SAC", until_200("sac", 100_000), "PPO's", until_200("ppo", 1_000_000))


def offline(options):
    """50,000 steps that a half-trained PPO policy drew."""

    def trial(seed):
        train("ppo", "Hopper-v5", name="hopper", target_return=1200, evaluations=100, eval_episodes=5, seed=seed)
        episode = load("models/hopper").episode(seed=seed)
        write_log("hopper", "Hopper-v5", lambda seen: episode.sample(seen).action, 50_000)
        figures = {"the logged policy": mean_return("Hopper-v5", greedy("hopper", 1), 30)}
        for algorithm in "bc", "sac":
            learnt, seconds = timed(train_on_traffic, algorithm, "log", name="hopper", seed=seed)
            figures[algorithm] = mean_return("Hopper-v5", greedy("hopper", learnt.version), 30)
            figures[f"{algorithm}'s CPU seconds"] = seconds
        return figures

    measure("Hopper-v5 from a log", options.seeds, trial)


def clone_log(options):
    lander = gymnasium.make("LunarLander-v3")

    def teacher(observation):
        return heuristic(lander, observation)

    def trial(seed):
        write_log("lander", "LunarLander-v3", teacher, 10_000)
        _, seconds = timed(train_on_traffic, "bc", "log", name="lander", seed=seed)
        return {"pupil": mean_return("LunarLander-v3", greedy("lander", 1)), "CPU seconds": seconds}

    report("LunarLander's heuristic", mean_return("LunarLander-v3", teacher))
    measure("its clone from 10,000 logged steps", options.seeds, trial)


def clone_rule(options):
    def trial(seed):
        trained, seconds = timed(train, "bc", f"{HEATER}:Heater", teacher=f"{HEATER}:PI", memory="gru", seed=seed)
        return {"pupil": trained.score.mean_return, "teacher": trained.teacher_return, "CPU seconds": seconds}

    measure("the clone of a PI controller", options.seeds, trial)


def from_import(algorithm, steps, options):
    """A half-trained policy of Stable-Baselines3's PPO. Each evaluation has the same 32 episodes as the import's."""
    from stable_baselines3 import PPO

    from actserve_trainer.envs.seeds import selection_seeds

    env_id = "Hopper-v5"

    def trial(seed):
        PPO("MlpPolicy", env_id, seed=seed, device="cpu").learn(16_000).save("theirs.zip")
        run("import", "theirs.zip", "--name", "hopper", "--env", env_id, "--trust-pickle")
        episodes = play(env_id, greedy("hopper", 1), 32, selection_seeds(1)[0])
        figures = {"the import": statistics.mean(sum(float(step[2]) for step in steps) for steps in episodes)}
        given = {"start_from": "hopper@1", "evaluations": 8, "eval_episodes": 32, "device": "cpu"}
        trained, seconds = timed(train, algorithm, env_id, steps=steps, seed=seed, **given)
        returns = trained.history.evaluation.returns
        return figures | {"its clone": returns[0], "lowest": min(returns), "last": returns[-1], "CPU seconds": seconds}

    measure(f"{algorithm} --from an import on {env_id}, {steps:,} steps", options.seeds, trial)


CASES = {
    "pendulum": pendulum,
    "fetch": fetch,
    "clone-log": clone_log,
    "clone-rule": clone_rule,
    "import-ppo": partial(from_import, "ppo", 60_000),
    "import-sac": partial(from_import, "sac", 8000),
    "lunar": lunar,
    "offline": offline,
    "mujoco": mujoco,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--peer", action="store_true")
    given = parser.parse_args()
    for case in given.cases or CASES:
        CASES[case](given)
