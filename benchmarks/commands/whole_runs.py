"""Commands that have no input to grow: help, the demo, and a sweep on one worker and on two."""

from functools import partial
from pathlib import Path

from benchmarks.commands.cases import Cases, actserve

CASES = Cases()
SWEEP = """
algorithm = "a2c"
env = "CartPole-v1"
seeds = 6

[search]
learning_rate = [0.001, 0.003]
discount = [0.98, 0.99]
"""

CASES.command("--help")
CASES.command("train ppo --help")
for workers in 1, 2:
    CASES.command(f"sweep 24-trials.toml --workers {workers}", given=lambda _: Path("24-trials.toml").write_text(SWEEP))


def first_run(arguments, _):
    empty = str(Path("empty").absolute())
    yield lambda: actserve(*arguments, NUMBA_CACHE_DIR=empty, XDG_CACHE_HOME=empty)


def later_run(arguments, _):
    actserve(*arguments)
    yield lambda: actserve(*arguments)


for line in "demo", "train sarsa CliffWalking-v1", "train a2c CartPole-v1":
    CASES.add(f"actserve {line}, the first on a machine")(partial(first_run, line.split()))
    CASES.add(f"actserve {line}, a later one")(partial(later_run, line.split()))
