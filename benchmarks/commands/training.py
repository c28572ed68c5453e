"""Training in a simulator, and the other commands on each kind of simulator."""

import shutil
from pathlib import Path

from benchmarks.commands import inputs
from benchmarks.commands.cases import Cases, actserve
from tests.commands import ROOT

CASES = Cases()
command = CASES.command
TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"
BATCH = """
import gymnasium

def make(num_envs=64):
    return gymnasium.make_vec("CartPole-v1", num_envs)
"""


def examples(_):
    for name in "encoder.py", "heater.py", "workshop.py":
        shutil.copy(ROOT / "examples" / name, name)


def batch(_):
    inputs.candidate()
    Path("batch.py").write_text(BATCH)


def imported(_):
    inputs.onnx_file(70)
    actserve("import", "p.onnx", "--name", "p", "--env", "CartPole-v1", "--output", "logits")


def player(_):
    actserve("train", "ppo", TIC_TAC_TOE, "--self-play", "--steps", "1000", "--name", "p")


command("check envs.py:Sensors", 3000, "numbers in an observation", inputs.environments)
command("train expected-sarsa Taxi-v4 --episodes {n}", 300_000, "episodes")
command("train q-learning envs.py:lake --episodes 30000", 3000, "states", inputs.environments)
command("train sarsa Blackjack-v1 --episodes {n}", 10_000, "episodes")
command("train a2c Acrobot-v1 --steps {n}", 30_000, "steps")
command("train ppo Pendulum-v1 --steps {n}", 10_000, "steps")
command("train bandit Blackjack-v1 --steps {n}", 5000, "steps")
command("train ppo envs.py:Sensors --steps 3000", 300, "numbers in an observation", inputs.environments)
command("train ppo workshop.py:Workshop --steps {n}", 7000, "steps", examples)
command("train ppo Acrobot-v1 --encoder encoder.py:Residual --steps {n}", 7000, "steps", examples)
command("train ppo CartPole-v1 --from p --steps {n}", 7000, "steps", imported)
command("train sac Pendulum-v1 --steps {n}", 300, "steps")
command("train sac Acrobot-v1 --steps {n}", 300, "steps")
command("train bc heater.py:Heater --teacher heater.py:PI --frames 4 --steps {n}", 7000, "steps", examples)
command("sweep sweep.toml", 10, "trials", inputs.sweep_file)

command('check batch.py:make --env-kwargs {{"num_envs":{n}}}', 700, "slots", batch)
command("train ppo batch.py:make --steps {n}", 70_000, "steps", batch)
command("train ppo batch.py:make --steps 300000 --envs {n}", 700, "slots", batch)
command("eval p --models models --env batch.py:make --episodes {n}", 300, "episodes", batch)
command("compare p@2 p@1 --env batch.py:make --episodes {n}", 300, "episodes", batch)

command(f"check {TIC_TAC_TOE}")
command(f"train ppo {TIC_TAC_TOE} --self-play --steps {{n}}", 30_000, "steps")
command(f"eval p --models models --env {TIC_TAC_TOE} --episodes {{n}}", 700, "episodes", player)
command(f"compare p random --models models --env {TIC_TAC_TOE} --episodes {{n}}", 700, "episodes", player)
