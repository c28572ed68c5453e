"""PPO on batched simulators, beside rsl_rl 6.1. It needs the extra `bench`.

    python -m benchmarks.batched [hopper] [ant] [rate] [wide-rate]    the default is the first three, in 20 minutes

Both sides have the same cores for EnvPool, and one thread for torch. Our minute includes our evaluations. Neither
side's time includes starting up or its final score.
"""

import math
import statistics
import sys
import tempfile
import time
from functools import partial

import gymnasium
import numpy as np
import torch

from actserve_policy import Store
from actserve_policy.cores import usable_cores
from actserve_trainer import train
from benchmarks.figures import report
from benchmarks.learners import Ours

OUR_SECONDS = 60
THEIR_SECONDS = 120
SCORING_SEED = 10_000
SCORED_EPISODES = 24


def pool(task, envs, seed):
    import envpool

    return envpool.make_gymnasium(task, num_envs=envs, seed=seed, num_threads=math.ceil(usable_cores()))


def score(task, act):
    """The mean return of each slot's first episode, played greedily. Both sides get the same starts."""
    envs = pool(task, SCORED_EPISODES, SCORING_SEED)
    space = envs.single_action_space
    observations, _ = envs.reset()
    returns = np.zeros(SCORED_EPISODES)
    playing = np.ones(SCORED_EPISODES, bool)
    while playing.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.clip(act(observations), space.low, space.high))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def our_run(task, seed):
    with tempfile.TemporaryDirectory() as models:
        trained = train("ppo", f"envpool:{task}", models=models, seed=seed, device="cpu", max_seconds=OUR_SECONDS)
        policy = Store(models).load(trained.name)
        return score(task, lambda observations: policy.predict_batch(observations).actions), trained.steps


def their_run(task, seed):
    """The example's networks of 256-256-256 are meant for a GPU: on a CPU they would leave it far fewer steps."""
    from benchmarks.rsl_rl_peer import ResettingPool, RslRl

    peer = RslRl(ResettingPool(pool(task, 64, 64 * seed)), (64, 64), seed)
    end = time.perf_counter() + THEIR_SECONDS
    while time.perf_counter() < end:
        peer.update()
    return score(task, peer.act), peer.steps


def race(task):
    ours = []
    theirs = []
    for seed in range(3):
        for name, run, scores in ("actserve", our_run, ours), ("rsl_rl", their_run, theirs):
            mean_return, steps = run(task, seed)
            scores.append(mean_return)
            print(f"  seed {seed}: {name} scores {mean_return:,.0f} after {steps:,} steps", flush=True)
    peer = f"rsl_rl's after {THEIR_SECONDS} s"
    report(f"{task}, the score after {OUR_SECONDS} s", statistics.median(ours), peer, statistics.median(theirs))


class FreeSimulator(gymnasium.Env):
    """Of Isaac Lab's kind, with the sizes of a quadruped. It only hands out tensors that it drew at the start."""

    device = "cpu"
    max_episode_length = 1000
    single_observation_space = gymnasium.spaces.Dict({"policy": gymnasium.spaces.Box(-np.inf, np.inf, (48,))})
    single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))

    def __init__(self, num_envs=4096):
        generator = torch.Generator().manual_seed(0)
        self.num_envs = num_envs
        self.observation_space = gymnasium.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observations = torch.randn(50, num_envs, 48, generator=generator)
        self.rewards = torch.randn(50, num_envs, generator=generator)
        self.terminated = torch.arange(50)[:, None] == torch.arange(num_envs) % 50
        self.truncated = torch.zeros(num_envs, dtype=torch.bool)
        self.clock = 0

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return {"policy": self.observations[0]}, {}

    def step(self, actions):
        now = self.clock = (self.clock + 1) % 50
        return {"policy": self.observations[now]}, self.rewards[now], self.terminated[now], self.truncated, {}


def rate(hidden, rounds):
    """The sides update by turns, after one update each to warm up."""
    from benchmarks.rsl_rl_peer import RslRl

    alike = {"rollout_steps": 24, "epochs": 5, "minibatches": 4, "hidden": hidden, "activation": "elu"}
    ours = Ours("ppo", FreeSimulator, envs=4096, steps=10**9, **alike)
    peer = RslRl(FreeSimulator(), hidden, seed=0)

    def rate_of(side, update):
        steps = side.steps
        began = time.perf_counter()
        update()
        return (side.steps - steps) / (time.perf_counter() - began)

    rates = [
        (rate_of(ours, lambda: ours.train_to(ours.steps + 1)), rate_of(peer, peer.update)) for _ in range(rounds + 1)
    ]
    our, their = map(statistics.median, zip(*rates[1:], strict=True))
    report(f"4,096 free environments, hidden {hidden}, steps/s", our, "rsl_rl", their)


PARTS = {
    "hopper": partial(race, "Hopper-v5"),
    "ant": partial(race, "Ant-v5"),
    "rate": partial(rate, (64, 64), 5),
    "wide-rate": partial(rate, (256, 256, 256), 3),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ["rate", "hopper", "ant"]:
        PARTS[part]()
