"""A2C's scores with default settings, for seeds 0 to 4: 100 greedy episodes on gymnasium's environment, on new seeds.

python -m benchmarks.a2c_scores [ENV...]    the default is all six
"""

import statistics
import sys

from actserve_trainer.config import resolve_settings
from actserve_trainer.run import fit
from benchmarks.targets import report

TARGETS = {
    "CartPole-v1": 500,
    "Acrobot-v1": -83,
    "MountainCar-v0": -111,
    "Pendulum-v1": -163,
    "MountainCarContinuous-v0": 91,
    "LunarLander-v3": 200,
}


def score(env, seed):
    run = fit("a2c", env, resolve_settings("a2c", env, {"seed": seed, "device": "cpu"}))
    print(f"  {env}, seed {seed}: {run.score.mean_return:.1f} after {run.steps:,} steps", flush=True)
    return run.score.mean_return


if __name__ == "__main__":
    for env in sys.argv[1:] or TARGETS:
        median = statistics.median(score(env, seed) for seed in range(5))
        report(env, f"median {median:.1f}", TARGETS[env], median >= TARGETS[env])
