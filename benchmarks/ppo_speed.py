"""How soon PPO's defaults reach a fixed score, beside Stable-Baselines3 with VecNormalize and RL Zoo's settings.

    python -m benchmarks.ppo_speed [hopper] [lander] [repeat-first]    the default is all of them

Only training is timed, on one thread each. A peer that has had five times our time is stopped.
"""

import math
import statistics
import sys

import torch
from sb3_contrib import RecurrentPPO
from stable_baselines3 import PPO

from benchmarks.figures import report
from benchmarks.learners import Ours, Theirs, seconds_to_threshold

PATIENCE = 5
EVERY = 32_768
# From the Zoo's hyperparams/ppo.yml. It has nothing for POPGym, so that has ppo_lstm.yml's CartPoleNoVel-v1, at its
# first rates, with an LSTM as wide as ours.
HOPPER = {"envs": 1, "batch_size": 32, "n_steps": 512, "gamma": 0.999, "learning_rate": 9.80828e-05, "n_epochs": 5}
HOPPER |= {"ent_coef": 0.00229519, "gae_lambda": 0.99, "max_grad_norm": 0.7, "vf_coef": 0.835671}
HOPPER["policy_kwargs"] = {
    "log_std_init": -2,
    "ortho_init": False,
    "activation_fn": torch.nn.ReLU,
    "net_arch": [256, 256],
}
LANDER = {
    "envs": 16,
    "n_steps": 1024,
    "batch_size": 64,
    "gae_lambda": 0.98,
    "gamma": 0.999,
    "n_epochs": 4,
    "ent_coef": 0.01,
}
RECURRENT = {"envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
RECURRENT |= {"learning_rate": 0.001, "policy_kwargs": {"lstm_hidden_size": 64}}
RACES = {
    "hopper": ("Hopper-v5", 2000, {}, (PPO, "MlpPolicy"), HOPPER),
    "lander": ("LunarLander-v3", 200, {}, (PPO, "MlpPolicy"), LANDER),
    "repeat-first": (
        "popgym:popgym-RepeatFirstEasy-v0",
        0.9,
        {"memory": "gru"},
        (RecurrentPPO, "MlpLstmPolicy"),
        RECURRENT,
    ),
}


def race(env, threshold, given, peer, options):
    """The median of our three seeds sets how long each of the peer's may take."""
    ours = []
    theirs = []
    for seed in range(3):
        side = Ours("ppo", env, seed, **given)
        with side.task.player() as player:
            ours.append(seconds_to_threshold(side, player, threshold, EVERY, side.settings.steps))
    our = statistics.median(ours)
    for seed in range(3):
        with Ours("ppo", env).task.player() as player:
            side = Theirs(*peer, env, seed, normalize=True, **options)
            theirs.append(seconds_to_threshold(side, player, threshold, EVERY, 10**6, PATIENCE * our))
    print("  seconds, ours / theirs:", ", ".join(f"{a:.1f} / {b:.1f}" for a, b in zip(ours, theirs, strict=True)))
    their = statistics.median(theirs)
    ratio = f"{their / our:.1f}x sooner than {their:.0f} s" if their < math.inf else f"over {PATIENCE}x sooner"
    report(f"{env} to {threshold:g}", f"{our:.1f} s, {ratio}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[1:] or RACES:
        race(*RACES[name])
