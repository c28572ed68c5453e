"""The speed of A2C and PPO on a GPU, in runs that must still learn CartPole.

python -m benchmarks.deep_gpu [DEVICE]    cpu runs the same jobs slowly, which shows that their settings learn
"""

import sys

from benchmarks.figures import report
from benchmarks.learners import Ours, timed

JOBS = {
    "a2c": {"envs": 16_384, "steps": 30_000_000},
    "ppo": {
        "envs": 8192,
        "rollout_steps": 32,
        "epochs": 4,
        "minibatches": 4,
        "steps": 8_000_000,
        "learning_rate": 0.002,
    },
}

if __name__ == "__main__":
    device = sys.argv[1] if sys.argv[1:] else "cuda"
    for algorithm, settings in JOBS.items():
        ours = Ours(algorithm, "CartPole-v1", device=device, **settings)
        seconds = timed(ours, ours.settings.steps)
        with ours.task.player() as player:
            score = player.returns(ours.actor(), range(100)).mean()
        rate, what = ours.steps / seconds, f"{algorithm} on {device}, {settings['envs']:,} environments"
        report(what, f"{rate / 1e6:.1f}M steps/s")
        assert score >= 475, f"its last policy scores only {score:.1f}"
