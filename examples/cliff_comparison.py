"""Example 6.6 of Sutton and Barto's Reinforcement Learning: An Introduction.

Q-learning learns the shortest path, along the cliff's edge, and falls off while it explores. Sarsa allows for its own
exploration, takes the long way round, and so earns more during training.

    python examples/cliff_comparison.py [PLOT.png]
"""

import sys
import tempfile

import numpy as np
from matplotlib.figure import Figure

from actserve_trainer import train

SETTINGS = {
    "episodes": 500,
    "learners": 200,  # the curve is their mean
    "discount": 1,
    "learning_rate": 0.5,
    "final_learning_rate": 0.5,
    "average_first": False,
    "epsilon_start": 0.1,
    "epsilon_end": 0.1,
    "max_episode_steps": 10_000,
    "evaluations": 1,
    "score_episodes": 1,
}

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.subplots()
with tempfile.TemporaryDirectory() as models:
    for algorithm in ("sarsa", "q-learning"):
        returns = train(algorithm, "CliffWalking-v1", models=models, **SETTINGS).history.training.returns
        print(f"{algorithm}: {np.mean(returns[-100:]):.1f} an episode while exploring")
        axes.plot(range(1, len(returns) + 1), returns, label=algorithm)
axes.set(xlabel="episode", ylabel="return, mean of 200 learners", ylim=(-100, 0), title="Cliff walking with ε = 0.1")
axes.legend(loc="lower right")
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "cliff_comparison.png", dpi=110)
