"""The scores of A2C and PPO with default settings: 100 greedy episodes on seeds that training never saw.

python -m benchmarks.scores [TEXT...]    only the tasks whose names hold one of these, such as a2c or Hopper
"""

import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from actserve_policy.cores import usable_cores
from actserve_trainer.run.simulator_run import fit
from actserve_trainer.settings.resolving import resolve_settings
from benchmarks.figures import report

PRESETS = "CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1", "MountainCarContinuous-v0", "LunarLander-v3"
POSITION_ONLY = "popgym:popgym-PositionOnlyCartPoleEasy-v0"
TASKS = [  # the algorithm, the environment, the settings that are given, and the number of seeds
    *(("a2c", env, {}, 3) for env in PRESETS),
    ("a2c", "CartPole-v1", {"keep": "last"}, 20),
    *(("ppo", env, {}, 3) for env in ("Hopper-v5", "HalfCheetah-v5")),
    ("ppo", "Walker2d-v5", {}, 5),
    ("ppo", "LunarLander-v3", {}, 4),
    ("ppo", "Pendulum-v1", {"steps": 30_000}, 3),
    ("ppo", "BipedalWalker-v3", {"steps": 5_000_000}, 1),
    ("ppo", "popgym:popgym-RepeatFirstEasy-v0", {"memory": "gru"}, 1),
    ("ppo", POSITION_ONLY, {"frames": 4}, 1),
    ("ppo", POSITION_ONLY, {"memory": "lstm"}, 1),
    ("ppo", "minigrid:MiniGrid-MemoryS7-v0", {"memory": "gru", "leave_out": "mission"}, 1),
    ("ppo", "examples/catch.py:Catch", {"steps": 100_000}, 1),
]


def train(algorithm, env, given):
    began = time.process_time()
    run = fit(algorithm, env, resolve_settings(algorithm, env, given | {"device": "cpu"}))
    return run.score.mean_return, run.steps, time.process_time() - began


def main(texts):
    """Each run takes one core, and a seed gives the same policy however many run at once."""
    with ProcessPoolExecutor(max(1, int(usable_cores())), multiprocessing.get_context("spawn")) as pool:
        runs = {
            name: [pool.submit(train, algorithm, env, given | {"seed": seed}) for seed in range(seeds)]
            for algorithm, env, given, seeds in TASKS
            for name in [f"{algorithm} {env} {given or ''}".strip()]
            if any(text in name for text in texts or [""])
        }
        for name, futures in runs.items():
            scores, steps, seconds = zip(*(future.result() for future in futures), strict=True)
            figure = f"median {statistics.median(scores):.4g} of {', '.join(f'{score:.4g}' for score in scores)}"
            report(name, f"{figure}; {max(steps):,} steps in {statistics.median(seconds):.0f} s of CPU")
    return not runs


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
