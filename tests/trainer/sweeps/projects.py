"""A small sweep over an environment in a user's own file, which reads a data file."""

import json

ENVIRONMENT = """
import os, pathlib, time
import gymnasium

class Lake(gymnasium.Wrapper):
    '''Training with seed 1 waits while the file that LAKE_GATE names exists, so that a test can catch it midway.'''

    def __init__(self):
        super().__init__(gymnasium.make("FrozenLake-v1", desc=pathlib.Path("maps/lake.txt").read_text().split()))

    def reset(self, seed=None, options=None):
        if seed == 2**30 + 663_608_943 and (gate := os.environ.get("LAKE_GATE")):
            pathlib.Path(f"{gate}.{os.environ.get('LAKE_NODE', 'reached')}").touch()
            while pathlib.Path(gate).exists():
                time.sleep(0.02)
        return super().reset(seed=seed)
"""

SWEEP = """
algorithm = "q-learning"
env = "lake.py:Lake"
seeds = 3
files = ["maps/*.txt"]

[settings]
evaluations = 1
eval_episodes = 5
score_episodes = 50

[search]
episodes = [1, 400]
discount = [0.9, 0.99]
"""


def write_project(folder, sweep=SWEEP, environment=ENVIRONMENT):
    (folder / "maps").mkdir(parents=True)
    (folder / "maps" / "lake.txt").write_text("SFF FHF FFG")
    (folder / "lake.py").write_text(environment)
    (folder / "sweep.toml").write_text(sweep)
    return folder


def outcome(folder):
    """The results, and the table that was published."""
    (results,) = folder.glob("models/*/sweeps/*/results.json")
    return json.loads(results.read_text()), (results.parents[2] / "1" / "q_table.json").read_text()
