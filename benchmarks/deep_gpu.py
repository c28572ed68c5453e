"""The speed of A2C and PPO on a GPU beside rejax with the same settings, in runs where we must still learn CartPole.

python -m benchmarks.deep_gpu [DEVICE]    cpu runs the same jobs slowly, which shows that their settings learn
"""

import json
import subprocess
import sys
import time

from benchmarks.figures import report
from benchmarks.learners import Ours, timed
from tests.commands import ROOT, environment

SHARED = {"activation": "tanh", "discount": 0.98, "gae_lambda": 0.95, "entropy_bonus": 0.01, "learning_rate": 0.002}
PPO = {"rollout_steps": 32, "epochs": 4, "minibatches": 4}
JOBS = [
    ("a2c", {"envs": 16_384, "rollout_steps": 12, "hidden": (64, 64), "steps": 60_000_000}),
    ("ppo", {"envs": 8192, "hidden": (64, 64), "steps": 16_000_000} | PPO),
    ("ppo", {"envs": 4096, "hidden": (512, 512), "steps": 8_000_000, "learning_rate": 0.0005} | PPO),
]


def rejax(settings, device):
    command = [ROOT / ".tools" / "rejax" / "bin" / "python", ROOT / "benchmarks" / "rejax_ppo.py", "0"]
    # JAX would otherwise ask for most of the GPU's memory at once, of which this process may hold some.
    variables = environment(JAX_PLATFORMS=device, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    return json.loads(subprocess.check_output([*command, json.dumps(settings)], env=variables))


def ours(algorithm, settings, device, compiled):
    """As for rejax, the rate leaves out compiling and evaluations."""
    began = time.perf_counter()
    side = Ours(algorithm, "CartPole-v1", device=device, compile=compiled, **settings)
    side.train_to(1)
    start = time.perf_counter() - began
    first_steps = side.steps
    seconds = timed(side, side.settings.steps)
    with side.task.player() as player:
        score = player.returns(side.actor(), range(100)).mean()
    return {"score": score, "rate": (side.steps - first_steps) / seconds, "start": start}


def main(device):
    unsolved = []
    for algorithm, given in JOBS:
        settings = SHARED | given
        name = f"{algorithm}, {settings['envs']:,} x {settings['rollout_steps']}, hidden {settings['hidden']}"
        peer = rejax(settings, device)
        print(f"  rejax starts in {peer['start']:.1f} s, and its sampled play scores {peer['score']:.0f}")
        for compiled in False, True:
            own = ours(algorithm, settings, device, compiled)
            what = f"{name}{', compiled' * compiled}"
            print(f"  we start in {own['start']:.1f} s, and our greedy play scores {own['score']:.0f}")
            report(f"{what}, steps/s", own["rate"], "rejax", peer["rate"])
            if own["score"] < 475:
                unsolved.append(what)
    return f"CartPole was not solved by {'; '.join(unsolved)}" if unsolved else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1] if sys.argv[1:] else "cuda"))
