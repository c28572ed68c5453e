"""A2C's speed beside Stable-Baselines3's, on one thread each, and its memory in a longer run.

    python -m benchmarks.a2c_speed [rate] [lander] [cartpole] [acrobot] [rejax] [memory]    default: all

Only training is timed, on both sides, with no imports, set-up or evaluations. `rejax` times whole commands too.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

import gymnasium
import torch

from actserve_evaluation.environments.making import EnvMaker
from actserve_trainer.envs.task import Task
from actserve_trainer.settings.resolving import resolve_settings
from benchmarks import learners
from benchmarks.figures import report
from benchmarks.learners import seconds_to_threshold, timed
from benchmarks.memory import report_longer_training
from tests.commands import ACTSERVE, ROOT, environment

# RL Baselines3 Zoo's hyperparams/a2c.yml. What it does not name is Stable-Baselines3's default.
ZOO = {
    "CartPole-v1": {"envs": 8, "ent_coef": 0.0},
    "Acrobot-v1": {"envs": 16, "normalize": True, "ent_coef": 0.0},
    "LunarLander-v3": {
        "envs": 8,
        "gamma": 0.995,
        "n_steps": 5,
        "learning_rate": lambda left: 0.00083 * left,
        "ent_coef": 0.00001,
    },
}
# The size of our preset, with 64-64 networks.
REJAX = {"steps": 200_000, "envs": 64, "rollout_steps": 12, "hidden": (64, 64), "activation": "tanh"}
REJAX |= {"learning_rate": 0.003, "discount": 0.98, "gae_lambda": 0.95, "entropy_bonus": 0.01}


Ours = partial(learners.Ours, "a2c")


def Theirs(env, seed=0, **given):
    from stable_baselines3 import A2C

    return learners.Theirs(A2C, "MlpPolicy", env, seed, **ZOO[env] | given)


def compare_rates(what, ours, our_steps, theirs, their_steps):
    def rate_of(side, steps):
        seconds = timed(side, steps)
        return side.steps / seconds

    rounds = [(rate_of(ours(seed), our_steps), rate_of(theirs(seed), their_steps)) for seed in range(3)]
    our, their = map(statistics.median, zip(*rounds, strict=True))
    report(what, f"{our:,.0f} steps/s, {our / their:.1f}x {their:,.0f}")


def rate():
    env = "CartPole-v1"
    preset = resolve_settings("a2c", env)
    compare_rates("CartPole, preset and Zoo", partial(Ours, env), preset.steps, partial(Theirs, env), 20_000)
    for envs, steps, length in (8, 5, 20_000), (preset.envs, preset.rollout_steps, 80_000), (256, 16, 120_000):
        alike = {"hidden": (64, 64), "activation": "tanh", "network": "separate"}  # Stable-Baselines3's network
        ours = partial(Ours, env, envs=envs, rollout_steps=steps, steps=3 * length, **alike)
        theirs = partial(Theirs, env, envs=envs, n_steps=steps)
        compare_rates(f"CartPole, both 64-64 tanh, {envs} x {steps}", ours, 3 * length, theirs, length)


def lander():
    env = "LunarLander-v3"
    compare_rates("LunarLander, preset and Zoo", partial(Ours, env), 40_000, partial(Theirs, env), 40_000)


def sooner(env, every):
    threshold = gymnasium.spec(env).reward_threshold
    budget = resolve_settings("a2c", env).steps
    with Task.inspect(EnvMaker(env)).player() as player:
        race = partial(seconds_to_threshold, player=player, threshold=threshold, every=every)
        times = [
            (race(Ours(env, seed, eval_episodes=1), budget=budget), race(Theirs(env, seed), budget=500_000))
            for seed in range(10)
        ]
    print("  seconds, ours / theirs:", ", ".join(f"{our:.3f} / {their:.2f}" for our, their in times))
    our, their = map(statistics.median, zip(*times, strict=True))
    figure = f"{our:.3f} s, {their / our:.1f}x sooner than {their:.2f} s"
    report(f"{env} to {threshold:g}", figure)


def beside_rejax():
    """Whole commands, from a cold start. Ours must score 475; rejax's time counts whatever it scores."""

    def whole(*command, **variables):
        began = time.perf_counter()
        done = subprocess.run(command, check=True, capture_output=True, env=environment(**variables))
        return time.perf_counter() - began, json.loads(done.stdout)

    rounds = []
    for seed in map(str, range(5)):
        with tempfile.TemporaryDirectory() as models:
            arguments = "train", "a2c", "CartPole-v1", "--seed", seed, "--models", models, "--json"
            ours, result = whole(*ACTSERVE, *arguments, XDG_CACHE_HOME=f"{models}/.cache")
        theirs, peer = whole(
            ROOT / ".tools" / "rejax" / "bin" / "python", ROOT / "benchmarks" / "rejax_ppo.py", seed, json.dumps(REJAX)
        )
        print(f"  seed {seed}: we score {result['score']['mean_return']:.0f}, and rejax {peer['score']:.0f}")
        side = Ours("CartPole-v1", hidden=(64, 64))
        ours = ours if result["score"]["mean_return"] >= 475 else math.inf
        rounds.append(
            (ours, theirs - peer["again"], side.settings.steps / timed(side, side.settings.steps), peer["rate"])
        )
    ours, theirs, our_rate, their_rate = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{ours:.1f} s, {theirs / ours:.1f}x sooner than {theirs:.1f} s"
    report("CartPole, the whole command for 200,000 steps", figure)
    report("the same once compiled", f"{our_rate:,.0f} steps/s, {our_rate / their_rate:.2f}x {their_rate:,.0f}")


def memory():
    for engine, tensor_env, steps in ("tensors", "auto", 500_000), ("gymnasium", "off", 100_000):
        arguments = "a2c", "CartPole-v1", "--tensor-env", tensor_env, "--steps"
        report_longer_training(f"peak memory on {engine}", *arguments, length=steps)


PARTS = {
    "rate": rate,
    "lander": lander,
    "cartpole": partial(sooner, "CartPole-v1", 2048),
    "acrobot": partial(sooner, "Acrobot-v1", 4096),
    "rejax": beside_rejax,
    "memory": memory,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
