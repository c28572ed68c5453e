"""Prints A2C's steps a second of CPU time on CartPole, for settings given as JSON. It runs on every release."""

import json
import sys
import tempfile
import time

from actserve_trainer import train

BRIEF_EVALUATIONS = {"evaluations": 10, "eval_episodes": 1, "score_episodes": 1, "max_episode_steps": 100}

marks = []
with tempfile.TemporaryDirectory() as models:
    train(
        "a2c",
        "CartPole-v1",
        models=models,
        device="cpu",
        on_progress=lambda progress: marks.append((progress.steps, time.process_time())),
        **BRIEF_EVALUATIONS | json.loads(sys.argv[1]),
    )
(first_steps, began), (last_steps, ended) = marks[0], marks[-1]
print((last_steps - first_steps) / (ended - began))
